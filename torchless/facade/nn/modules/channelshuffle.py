"""A layer that interleaves groups of channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules._layer import Layer, Size, settings
from torch.nn.modules.module import Module
from torch.nn.modules.utils import _ntuple

__all__ = ["ChannelShuffle"]


class ChannelShuffle(Layer):
    _printed = ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)
