"""A softmax over many classes that spends less on the rare ones."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.container import ModuleList, Sequential
from torch.nn.modules.linear import Linear
from torch.nn.modules.module import Module

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if not cutoffs or any(
            int(high) != high or low >= high for low, high in itertools.pairwise([0, *cutoffs, n_classes])
        ):
            raise ValueError("cutoffs should be increasing integers between 1 and n_classes-1")
        self.in_features, self.n_classes, self.div_value, self.head_bias = in_features, n_classes, div_value, head_bias
        self.cutoffs, self.shortlist_size, self.n_clusters = [*cutoffs, n_classes], cutoffs[0], len(cutoffs)
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // div_value**depth)
            self.tail.append(
                Sequential(
                    Linear(in_features, width, False, device, dtype), Linear(width, high - low, False, device, dtype)
                )
            )

    def reset_parameters(self) -> None:
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        if target_.dim() > 1 or input_.shape[:-1] != target_.shape:
            raise RuntimeError(f"Expected one target for each input, but got shapes {input_.shape} and {target_.shape}")
        rows, target = input_.reshape(-1, self.in_features), target_.reshape(-1)
        if ((target < 0) | (target >= self.n_classes)).any():
            raise RuntimeError(f"Target values should be in [0, {self.n_classes - 1}]")
        in_head, output = target, rows.new_zeros(target.shape)
        for cluster, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            members = ((target >= low) & (target < high)).nonzero()[:, 0]
            if members.numel():
                in_head = in_head.index_fill(0, members, self.shortlist_size + cluster)
                within = self.tail[cluster](rows[members]).log_softmax(1).gather(1, target[members, None] - low)
                output = output.index_copy(0, members, within[:, 0])
        output = output + self.head(rows).log_softmax(1).gather(1, in_head[:, None])[:, 0]
        return _ASMoutput(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        head = self.head(input).log_softmax(1)
        tails = [tail(input).log_softmax(1) + head[:, i, None] for i, tail in enumerate(self.tail, self.shortlist_size)]
        return torch.cat([head[:, : self.shortlist_size], *tails], 1)

    def predict(self, input: Tensor) -> Tensor:
        return self.log_prob(input).argmax(1)
