"""Nested containers flatten and rebuild as in PyTorch."""

import collections
import dataclasses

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


def test_paths_lead_to_the_leaves(expect):
    pairs, spec = pytree.tree_flatten_with_path(TREE)
    expect([[pytree.keystr(path), leaf, pytree.key_get(TREE, path)] for path, leaf in pairs])
    expect([spec.num_nodes, spec.child(1).type.__name__, isinstance(spec.child(0).child(0), pytree.LeafSpec)])
    expect(len({spec, pytree.tree_structure(TREE), spec.child(0)}))
    expect(pytree.tree_map_with_path(lambda path, a, b: f"{pytree.keystr(path)}{a + b}", {"k": [1]}, {"k": [2]}))


def test_questions_about_leaves(expect):
    seen = []
    assert pytree.tree_map_only_(int, seen.append, TREE) is TREE
    expect([seen, pytree.tree_all(bool, TREE), pytree.tree_all_only(int, bool, TREE), pytree.tree_any(callable, TREE)])
    expect([pytree.arg_tree_leaves(1, [2], k=3), pytree.tree_is_leaf([]), pytree.map_only(int)(str)(2.0)])
    spec = pytree.tree_structure((1, [2, 3]))
    expect([pytree._broadcast_to_and_flatten(top, spec) for top in (7, (7, 8), (7,), [7, 8], ([7], 8))])


def test_registered_classes(expect):
    pair, old = dataclasses.make_dataclass("Pair", ["a", "b"]), dataclasses.make_dataclass("Old", ["a"])
    pytree.register_dataclass(pair)
    pytree._register_pytree_node(old, lambda value: ([value.a], None), lambda values, _: old(*values))
    expect(repr(pytree.tree_map(str, pair(old(1), None))))
    expect([pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(pair(None, [1]))])
    expect.raises(lambda: pytree.tree_leaves_with_path(old(1)))
    expect.raises(lambda: pytree.register_dataclass(pair, field_names=["a"]))
