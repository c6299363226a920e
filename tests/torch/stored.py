"""The model in formats/. When pickles change, run this to add a file for the new format."""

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


if __name__ == "__main__":
    import stored

    torch.save(stored.make_model(), sys.argv[1])
