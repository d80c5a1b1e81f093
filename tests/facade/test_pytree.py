"""Nested containers flatten and rebuild as in PyTorch."""

import collections

from torch.utils import _pytree as pytree

Point = collections.namedtuple("Point", "x y")
TREE = {"b": [1, (2, None)], "a": Point(3, collections.OrderedDict(k=4)), "c": collections.deque([5], 2)}


def test_flatten_and_map(expect):
    leaves, spec = pytree.tree_flatten(TREE)
    expect([leaves, spec.num_leaves, repr(pytree.tree_unflatten(range(6), spec))])
    expect(repr(pytree.tree_map_only(int, str, TREE)))
    expect(pytree.tree_map(max, {"a": 1, "b": [5]}, {"b": [2], "a": 3}))
    expect.raises(lambda: pytree.tree_unflatten([1], spec))
    expect.raises(lambda: pytree.tree_map(max, [1], [1, 2]))
