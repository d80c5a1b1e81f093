"""Flatten nested containers to their leaves, and rebuild them."""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchless.core.primitives import return_types

Context = Any
PyTree = Any
IsLeaf = Callable[[PyTree], bool] | None


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


KeyPath = tuple[Any, ...]


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: Callable[[Any], tuple[list[Any], Context]]
    unflatten_fn: Callable[[Any, Context], Any]
    flatten_with_keys_fn: Callable[..., Any] | None = None


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[list[Any], Context]],
    unflatten_fn: Callable[[Any, Context], Any],
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[..., Any] | None = None,
    from_dumpable_context: Callable[..., Any] | None = None,
    flatten_with_keys_fn: Callable[..., Any] | None = None,
) -> None:
    """Treat `cls` as a container. The arguments about dumping serve only `torch.export`, which is absent."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node.")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)


def _register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[list[Any], Context]],
    unflatten_fn: Callable[[Any, Context], Any],
    to_str_fn: Callable[..., Any] | None = None,
    maybe_from_str_fn: Callable[..., Any] | None = None,
    **options: Any,
) -> None:
    """The name until PyTorch 2.1. It lets a class be registered again."""
    SUPPORTED_NODES.pop(cls, None)
    register_pytree_node(cls, flatten_fn, unflatten_fn, **options)


_private_register_pytree_node = _register_pytree_node


def _deregister_pytree_node(cls: type) -> None:
    del SUPPORTED_NODES[cls]


def register_constant(cls: type) -> None:
    """Its instances go into a tree's structure, and are no leaves."""
    register_pytree_node(cls, lambda value: ([], value), lambda _, value: value, flatten_with_keys_fn=lambda x: ([], x))


def register_dataclass(
    cls: type,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
) -> None:
    """Its fields are children, but for those that are None."""
    dropped = drop_field_names or []
    declared = [each.name for each in dataclasses.fields(cls) if each.init] if dataclasses.is_dataclass(cls) else None
    names = declared if field_names is None else field_names
    if names is None:
        raise ValueError(f"{cls} is no dataclass, so field_names must be given.")
    if field_names is not None and declared is not None and set(names) != set(declared) - set(dropped):
        raise ValueError(f"field_names and drop_field_names must together be the fields {declared}.")

    def flatten(value: Any) -> tuple[list[Any], Context]:
        given = [name for name in names if getattr(value, name) is not None]
        return [getattr(value, name) for name in given], [given, [name for name in names if name not in given]]

    _register_pytree_node(
        cls,
        flatten,
        lambda values, context: cls(**_dict_unflatten(values, context[0]), **dict.fromkeys(context[1])),
        flatten_with_keys_fn=_keyed(flatten, lambda value: map(GetAttrKey, flatten(value)[1][0])),
    )


def _keyed(flatten: Callable[..., Any], keys: Callable[[Any], Iterable[Any]]) -> Callable[..., Any]:
    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Context]:
        children, context = flatten(node)
        return list(zip(keys(node), children)), context

    return flatten_with_keys


def _register_builtin(cls: Any, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    def keys(node: Any) -> Iterable[Any]:
        if cls is namedtuple:
            return map(GetAttrKey, node._fields)
        return map(MappingKey, node) if isinstance(node, dict) else map(SequenceKey, range(len(node)))

    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=_keyed(flatten, keys))


def _list_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d), None


def _list_unflatten(values: Iterable[Any], context: Context) -> list[Any]:
    return list(values)


def _dict_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d.values()), list(d.keys())


def _dict_unflatten(values: Iterable[Any], context: Context) -> dict[Any, Any]:
    return dict(zip(context, values, strict=True))


_dict_flatten_with_keys = _keyed(_dict_flatten, lambda d: map(MappingKey, d))

_register_builtin(tuple, _list_flatten, lambda items, _: tuple(items))
for _named in return_types.BY_NAME.values():
    _register_builtin(_named, lambda items: (list(items), type(items)), lambda items, cls: cls(items))
_register_builtin(list, _list_flatten, _list_unflatten)
_register_builtin(deque, lambda items: (list(items), items.maxlen), deque)
_register_builtin(dict, _dict_flatten, _dict_unflatten)
_register_builtin(OrderedDict, _dict_flatten, lambda values, keys: OrderedDict(_dict_unflatten(values, keys)))
_register_builtin(
    defaultdict,
    lambda d: (list(d.values()), [d.default_factory, list(d)]),
    lambda values, context: defaultdict(context[0], _dict_unflatten(values, context[1])),
)
# Stands for every named tuple; the context is the actual class.
_register_builtin(namedtuple, lambda items: (list(items), type(items)), lambda items, cls: cls(*items))


def _get_node_type(tree: PyTree) -> Any:
    cls = type(tree)
    return namedtuple if cls not in SUPPORTED_NODES and issubclass(cls, tuple) and hasattr(cls, "_fields") else cls


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return (is_leaf is not None and is_leaf(tree)) or _get_node_type(tree) not in SUPPORTED_NODES


_is_leaf = tree_is_leaf


@dataclass
class TreeSpec:
    """A tree without its leaves. A leaf's `type` is None."""

    type: Any
    context: Context
    children_specs: list[TreeSpec]

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))  # a context may be unhashable

    @property
    def num_nodes(self) -> int:
        return 1 + sum(child.num_nodes for child in self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    @property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"The tree holds {self.num_leaves} leaves, but {len(leaves)} were given.")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf():
            return next(leaves)
        children = [child._build(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The subtrees of `tree` that stand where this structure has leaves."""
        if self.is_leaf():
            return [tree]
        if _get_node_type(tree) is not self.type:
            raise ValueError(f"Node type mismatch; expected {self.type!r}, but got {type(tree)!r}.")
        children, context = SUPPORTED_NODES[self.type].flatten_fn(tree)
        if self.type is dict and set(context) == set(self.context):
            children = [tree[key] for key in self.context]
        elif context != self.context or len(children) != self.num_children:
            raise ValueError(f"Two nodes of type {self.type!r} differ in their keys or their length.")
        return [
            leaf
            for spec, child in zip(self.children_specs, children, strict=True)
            for leaf in spec.flatten_up_to(child)
        ]


class LeafSpec(TreeSpec):
    def __init__(self) -> None:
        super().__init__(None, None, [])


treespec_leaf = LeafSpec


def _collect(tree: PyTree, leaves: list[Any], is_leaf: IsLeaf) -> TreeSpec:
    node = SUPPORTED_NODES.get(_get_node_type(tree))
    if node is None or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return LeafSpec()
    children, context = node.flatten_fn(tree)
    return TreeSpec(node.type, context, [_collect(child, leaves, is_leaf) for child in children])


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, is_leaf)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    return treespec.unflatten(leaves)


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *(spec.flatten_up_to(rest) for rest in rests)))


def tree_map_(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    leaves, spec = tree_flatten(tree, is_leaf)
    for arguments in zip(leaves, *(spec.flatten_up_to(rest) for rest in rests)):
        func(*arguments)
    return tree


def map_only(type_or_types_or_pred: Any, /) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """A decorator, whose function then leaves all other values as they are."""
    return lambda func: functools.wraps(func)(_only(type_or_types_or_pred, func))


def _only(kind: Any, func: Callable[[Any], Any]) -> Callable[[Any], Any]:
    is_predicate = callable(kind) and not isinstance(kind, type)
    return lambda leaf: func(leaf) if (kind(leaf) if is_predicate else isinstance(leaf, kind)) else leaf


def tree_map_only(
    type_or_types_or_pred: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    return tree_map(_only(type_or_types_or_pred, func), tree, is_leaf=is_leaf)


def tree_map_only_(
    type_or_types_or_pred: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    return tree_map_(_only(type_or_types_or_pred, func), tree, is_leaf=is_leaf)


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    return tree_leaves((args, kwargs))


def tree_all(pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, tree_leaves(tree, is_leaf)))


def tree_all_only(type_or_types: Any, /, pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return tree_all(lambda leaf: not isinstance(leaf, type_or_types) or pred(leaf), tree, is_leaf)


def tree_any_only(type_or_types: Any, /, pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return tree_any(lambda leaf: isinstance(leaf, type_or_types) and pred(leaf), tree, is_leaf)


def _broadcast_to_and_flatten(tree: PyTree, treespec: TreeSpec, is_leaf: IsLeaf = None) -> list[Any] | None:
    """A value of `tree` for each leaf of `treespec`, or None unless `tree` has the top of that structure."""
    leaves, top = tree_flatten(tree, is_leaf)
    try:
        subtrees = top.flatten_up_to(treespec.unflatten([0] * treespec.num_leaves))
    except ValueError:
        return None
    return [leaf for leaf, subtree in zip(leaves, subtrees) for _ in tree_leaves(subtree)]


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    if tree_is_leaf(tree, is_leaf):
        return [((), tree)]
    node = SUPPORTED_NODES[_get_node_type(tree)]
    if node.flatten_with_keys_fn is None:
        raise ValueError(f"{node.type} was registered without a flatten_with_keys_fn, which paths need.")
    children = node.flatten_with_keys_fn(tree)[0]
    return [((key, *path), leaf) for key, child in children for path, leaf in tree_leaves_with_path(child, is_leaf)]


def tree_flatten_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    pairs, spec = tree_flatten_with_path(tree, is_leaf)
    rows = zip(pairs, *(spec.flatten_up_to(rest) for rest in rests))
    return spec.unflatten(func(*pair, *others) for pair, *others in rows)


def keystr(kp: KeyPath) -> str:
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    return functools.reduce(lambda parent, key: key.get(parent), kp, obj)
