"""Recurrent layers that a gradient can pass in evaluation mode, as when a guide is refined."""

from typing import Self

from torch import nn


class _AlwaysTraining(nn.Module):
    def train(self, mode: bool = True) -> Self:
        """cuDNN has no backward pass in evaluation mode. With no dropout, the two are the same."""
        return super().train()


class GRU(_AlwaysTraining, nn.GRU):
    pass


class LSTM(_AlwaysTraining, nn.LSTM):
    pass
