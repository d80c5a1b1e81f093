"""A layer that interleaves groups of channels."""

from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules._layer import Layer

__all__ = ["ChannelShuffle"]


class ChannelShuffle(Layer):
    _printed = ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)
