"""Gives TorchScript its public names back. The newest PyTorch has dropped them, but older ones are
served too, and MONAI and fvcore need them to be imported."""

import torch

torch.jit.script, torch.jit.interface = torch.jit._script.script, torch.jit._script.interface
torch.jit.trace = torch.jit._trace.trace
