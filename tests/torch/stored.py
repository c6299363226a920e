"""The models in formats/. When pickles change, run this to add files for the new format."""

import sys

import torch
from torch import nn

import syncbn_torch


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


def make_model():
    torch.manual_seed(0)
    convert, revert = syncbn_torch.convert_sync_batchnorm, syncbn_torch.revert_sync_batchnorm
    model = nn.Sequential(
        convert(nn.BatchNorm1d(3)),
        convert(nn.SyncBatchNorm(3), "node"),
        convert(OwnForward(3)),
        syncbn_torch.convert_syncbn_model(nn.BatchNorm1d(3), channel_last=True),
        syncbn_torch.SyncBatchNorm(3, channel_last=True, fuse_relu=True),
        syncbn_torch.apex.SyncBatchNorm(3, fuse_relu=True),
        syncbn_torch.SynchronizedBatchNorm1d(3),
        revert(syncbn_torch.SyncBatchNorm(3, fuse_relu=True)),
    ).double()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 1)
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(3), OwnForward(3)

    def forward(self, x, skips=False):
        x = torch.relu(self.first(x))
        return x if skips else self.second(x)


def make_features():
    """Format 1 had neither fusion nor skips."""
    block = syncbn_torch.convert_sync_batchnorm(Block().double(), fuse=True, allow_skips=True)
    return block, syncbn_torch.convert_model(nn.DataParallel(nn.BatchNorm1d(3)))


if __name__ == "__main__":
    import stored

    torch.save(stored.make_model(), f"{sys.argv[1]}.pt")
    torch.save(stored.make_features(), f"{sys.argv[1]}-features.pt")
