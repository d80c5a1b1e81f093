"""Stacks, indexes and maps dictionaries of tensors, and swaps a module's parameters."""

from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import torch

data = torch.stack([TensorDict({"x": torch.randn(3, 4), "more": {"y": torch.rand(3)}}, [3]) for _ in range(2)])
module = TensorDictModule(torch.nn.Linear(4, 2), ["x"], ["out"])
with (TensorDict.from_module(module).data * 2).to_module(module):
    results = module(data[:, 1:].reshape(-1)).apply(torch.tanh).to_dict()
