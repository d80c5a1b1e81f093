"""Random programs of views, writes, elementwise ops and reads, run on tensors and on numpy arrays side by side.

`python programs.py DEVICE FIRST_SEED COUNT` runs many. Values are integers, which both sides wrap in the same way.
"""

import math
import operator
import random
import sys

import numpy as np

import torch

SHAPES = [(), (1,), (6,), (4, 4), (3, 4), (1, 4), (2, 3, 4), (2, 2, 2, 3), (0, 4)]
BINARY = [(operator.add, operator.iadd), (operator.sub, operator.isub), (operator.mul, operator.imul)]
DTYPES = {torch.int32: np.int32, torch.int64: np.int64}
MOST_LIVE = 9


class Program:
    def __init__(self, device, seed):
        self.device, self.seed, self.random = device, seed, random.Random(seed)
        self.live, self.trace = [], []

    def run(self, steps=40):
        actions = {
            self.create: 1,
            self.view: 6,
            self.reshape: 2,
            self.compute: 8,
            self.convert: 2,
            self.copy_out: 2,
            self.update: 6,
            self.assign: 3,
            self.fill: 2,
            self.scatter: 1,
            self.read: 2,
            self.expose: 0.5,
        }
        self.create(None, None)
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            self.trace.append(action.__name__)
            with np.errstate(over="ignore"):
                action(*self.random.choice(self.live))
            while len(self.live) > MOST_LIVE:
                self.live.pop(self.random.randrange(MOST_LIVE))
        for pair in self.random.sample(self.live, len(self.live)):
            self.read(*pair)

    def keep_new(self, tensor, values):
        """The array gets the tensor's strides, so that the same reshapes are views on both sides."""
        order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
        array = np.empty([tensor.shape[dim] for dim in order], DTYPES[tensor.dtype]).transpose(np.argsort(order))
        assert np.shape(values) == array.shape
        array[...] = values
        self.live.append((tensor, array))

    def partner(self, array):
        """A number, or a live pair that broadcasts to the array's shape."""

        def fits(other):
            sizes = zip(reversed(other.shape), reversed(array.shape), strict=False)
            return other.ndim <= array.ndim and all(own in (1, size) for own, size in sizes)

        number = self.random.randrange(-3, 4)
        pairs = [pair for pair in self.live if pair[1].dtype == array.dtype and fits(pair[1])]
        return self.random.choice([(number, number), *pairs])

    def write(self, array, operand, on_tensor, values):
        """A write may be refused only for an overlap. Views whose own elements overlap are left alone."""
        positions = np.tensordot(array.strides, np.indices(array.shape), 1) if array.ndim else [0]
        if len(np.unique(positions)) < array.size:
            return
        try:
            on_tensor()
        except RuntimeError as error:
            assert "single memory location" in str(error) and np.shares_memory(array, operand)
        else:
            array[...] = values

    def create(self, *_):
        shape, dtype = self.random.choice(SHAPES), self.random.choice(list(DTYPES))
        values = np.arange(math.prod(shape)).reshape(shape)
        match self.random.randrange(3):
            case 0:
                self.keep_new(torch.arange(values.size, dtype=dtype, device=self.device).view(shape), values)
            case 1:
                self.keep_new(torch.full(shape, 7, dtype=dtype, device=self.device), np.full(shape, 7))
            case 2:
                self.keep_new(torch.tensor(values * 3 % 11, dtype=dtype, device=self.device), values * 3 % 11)

    def view(self, tensor, array):
        rank, choice = array.ndim, self.random.randrange(6)
        order = self.random.sample(range(rank), rank)
        if choice == 0:
            pair = tensor.permute(order), array.transpose(order)
        elif choice == 1 and rank > 1:
            diagonal = array.diagonal(0, *order[:2])
            diagonal.flags.writeable = True
            pair = tensor.diagonal(0, *order[:2]), diagonal
        elif choice == 2 and rank < 4:
            spread = np.lib.stride_tricks.as_strided(array, (2, *array.shape), (0, *array.strides))
            pair = tensor.expand(spread.shape), spread
        elif choice == 3 and 0 < rank < 4 and array.shape[order[0]] > 1:
            windows = np.lib.stride_tricks.sliding_window_view(array, 2, order[0], writeable=True)
            pair = tensor.unfold(order[0], 2, 1), windows
        else:
            slices = [slice(None), slice(None), slice(1, None), slice(-1), slice(None, None, 2)]
            index = (*(self.random.choice([*slices, -1] if size else slices) for size in array.shape), ...)
            pair = tensor[index], array[index]
        self.live.append(pair)

    def reshape(self, tensor, array):
        shape = self.random.choice([(array.size,), array.shape[::-1], (2, array.size // 2), (1, array.size)])
        if math.prod(shape) != array.size or not array.size:
            return
        result, values = tensor.reshape(shape), array.reshape(shape)
        if np.shares_memory(values, array):
            self.live.append((result, values))
        else:
            self.keep_new(result, values)

    def compute(self, tensor, array):
        (other, operand), (function, _) = self.partner(array), self.random.choice(BINARY)
        self.keep_new(function(tensor, other), function(array, operand))

    def convert(self, tensor, array):
        dtype = self.random.choice(list(DTYPES))
        self.keep_new(tensor.to(dtype, copy=True), array.astype(DTYPES[dtype]))

    def copy_out(self, tensor, array):
        if not array.ndim or not array.size:
            return
        dim = self.random.randrange(array.ndim)
        match self.random.randrange(3):
            case 0 if array.size < 50:
                self.keep_new(torch.cat([tensor, tensor + 1], dim), np.concatenate([array, array + 1], dim))
            case 1:
                self.keep_new(tensor.sum(dim), array.sum(dim, np.int64))
            case 2:
                self.keep_new(tensor[[-1, 0]], array[[-1, 0]])

    def update(self, tensor, array):
        (other, operand), (function, in_place) = self.partner(array), self.random.choice(BINARY)
        self.write(array, operand, lambda: in_place(tensor, other), function(array, operand))

    def assign(self, tensor, array):
        other, operand = self.partner(array)
        if self.random.randrange(2):
            self.write(array, operand, lambda: tensor.copy_(other), operand)
        else:
            self.write(array, operand, lambda: torch.add(tensor, other, out=tensor), array + operand)

    def fill(self, tensor, array):
        if self.random.randrange(2):
            self.write(array, 0, lambda: tensor.fill_(5), 5)
        else:
            self.write(array, 0, lambda: operator.setitem(tensor, tensor > 4, 2), np.where(array > 4, 2, array))

    def scatter(self, tensor, array):
        if array.ndim and array.size:
            values, index = array.copy(), torch.tensor([0, len(array) - 1, 0], device=self.device)
            np.add.at(values, [0, -1, 0], array[[0, -1, 0]] * 2)
            self.write(array, 0, lambda: tensor.index_add_(0, index, tensor[index] * 2), values)

    def expose(self, tensor, array):
        if self.device == "cpu":
            self.write(array, 0, lambda: tensor.numpy().fill(9), 9)

    def read(self, tensor, array):
        assert tensor.tolist() == array.tolist(), f"seed {self.seed}, after {self.trace}"


if __name__ == "__main__":
    device, first, count = sys.argv[1], *map(int, sys.argv[2:])
    for seed in range(first, first + count):
        Program(device, seed).run()
    print(f"{count} programs agree")
