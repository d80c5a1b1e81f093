"""Ranks arranged in a grid, with a process group along each dimension."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import torch
from torch import Tensor, distributed
from torch.distributed._groups import ProcessGroup, shared_group

__all__ = ["DeviceMesh", "init_device_mesh"]


class _Resources(threading.local):
    def __init__(self) -> None:
        self.mesh_stack: list[DeviceMesh] = []

    def get_current_mesh(self) -> DeviceMesh:
        if not self.mesh_stack:
            raise RuntimeError("No device mesh was given, and none is active")
        return self.mesh_stack[-1]

    def get_root_mesh(self, device_mesh: DeviceMesh) -> DeviceMesh:
        return device_mesh._root


_mesh_resources = _Resources()


def _line(grid: np.ndarray, through: Sequence[Any], dim: int) -> np.ndarray:
    return np.moveaxis(grid, dim, -1)[(*through[:dim], *through[dim + 1 :])]


def _prepare_process(device_type: str) -> None:
    if not device_type.isalpha():
        raise RuntimeError(f"A mesh takes a type of device, such as 'cuda', and not {device_type!r}")
    if not distributed.is_initialized():
        distributed.init_process_group()
    if device_type == "cuda" and not torch.cuda.current_device():  # the program has chosen no other
        rank = int(os.environ.get("LOCAL_RANK", distributed.get_rank()))
        torch.cuda.set_device(rank % max(torch.cuda.device_count(), 1))


class DeviceMesh:
    """`backend_override` chooses among engines, and there is only one.

    A mesh that is cut from another keeps, for each dimension, the steps in that root's flat list of ranks that lead
    from this rank to the others. Slicing, flattening and joining meshes only recombine those.
    """

    _ranks: np.ndarray
    _root: DeviceMesh
    _steps: list[np.ndarray]

    def __init__(
        self,
        device_type: str,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: Any = None,
        _init_backend: bool = True,
    ) -> None:
        ranks = np.array(mesh.tolist() if isinstance(mesh, Tensor) else mesh, np.int64, ndmin=1)
        if _init_backend:
            _prepare_process(device_type)
        if len(np.unique(ranks)) != ranks.size or not ranks.size:
            raise RuntimeError(f"A mesh needs ranks that differ, unlike {ranks.tolist()}")
        if _init_backend and not 0 <= ranks.min() <= ranks.max() < distributed.get_world_size():
            raise RuntimeError(f"The mesh {ranks.tolist()} does not fit a world of {distributed.get_world_size()}")
        self._describe(device_type, ranks, mesh_dim_names)
        if _init_backend and self._coordinate is not None:
            self.get_all_groups()

    def _describe(self, device_type: str, ranks: np.ndarray, names: Sequence[str] | None) -> None:
        if names and not len(set(names)) == len(names) == ranks.ndim:
            raise RuntimeError(f"A mesh of {ranks.ndim} dimensions needs as many different names, unlike {names}")
        self.device_type, self._ranks, self.mesh_dim_names = device_type, ranks, tuple(names) if names else None
        self.shape: tuple[int, ...] = ranks.shape
        self.ndim = ranks.ndim
        self._identity = device_type, ranks.shape, ranks.tobytes(), self.mesh_dim_names
        found = np.argwhere(ranks == (distributed.get_rank() if distributed.is_initialized() else 0))
        self._coordinate: tuple[int, ...] | None = tuple(found[0].tolist()) if len(found) else None
        self._groups: dict[int, ProcessGroup] = {}
        self._root, self._flattened = self, dict[str, np.ndarray]()
        self._steps = [
            (np.arange(size) - at) * math.prod(ranks.shape[dim + 1 :])
            for dim, (size, at) in enumerate(zip(ranks.shape, self._coordinate or ()))
        ]

    @property
    def mesh(self) -> Tensor:
        return torch.tensor(self._ranks.tolist(), dtype=torch.int32, device="cpu")

    def size(self, mesh_dim: int | None = None) -> int:
        return self._ranks.size if mesh_dim is None else self.shape[mesh_dim]

    def get_rank(self) -> int:
        return distributed.get_rank()

    def get_coordinate(self) -> tuple[int, ...] | None:
        return self._coordinate

    def _place(self) -> tuple[int, ...]:
        if self._coordinate is None:
            raise RuntimeError(f"Rank {self.get_rank()} is not part of the mesh {self._ranks.tolist()}")
        return self._coordinate

    def _device(self) -> torch.device:
        return torch.empty(0, device=self.device_type).device

    def _dim(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"This mesh has {self.ndim} dimensions, so mesh_dim must name one")
        if not isinstance(mesh_dim, str):
            return range(self.ndim)[mesh_dim or 0]
        if mesh_dim not in (self.mesh_dim_names or ()):
            raise KeyError(f"The mesh has no dimension {mesh_dim!r}. Its names are {self.mesh_dim_names}")
        return (self.mesh_dim_names or ()).index(mesh_dim)

    def get_group(self, mesh_dim: int | str | None = None) -> ProcessGroup:
        if isinstance(mesh_dim, str) and mesh_dim in self._root._flattened:
            return self[mesh_dim].get_group()
        if (dim := self._dim(mesh_dim)) not in self._groups:
            self._groups[dim] = shared_group(_line(self._ranks, self._place(), dim).tolist())
        return self._groups[dim]

    def get_all_groups(self) -> list[ProcessGroup]:
        return [self.get_group(dim) for dim in range(self.ndim)]

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if isinstance(mesh_dim, str) and mesh_dim in self._root._flattened:
            return self[mesh_dim].get_local_rank()
        return self._place()[self._dim(mesh_dim)]

    def _get_root_mesh(self) -> DeviceMesh:
        return self._root

    def _cut(self, steps: list[np.ndarray], names: Sequence[str] | None) -> DeviceMesh:
        root = self._root
        positions = functools.reduce(np.add.outer, steps) + np.ravel_multi_index(root._place(), root.shape)
        if len(np.unique(positions)) != positions.size:
            raise KeyError(f"The dimensions {names} overlap")
        made = DeviceMesh(self.device_type, root._ranks.flat[positions], mesh_dim_names=names, _init_backend=False)
        made._root, made._steps = root, steps
        for dim, own in enumerate(steps):  # the root's groups may be the user's own
            for other in (other for other in root._groups if np.array_equal(own, root._steps[other])):
                made._groups[dim] = root._groups[other]
        return made

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        if self.mesh_dim_names is None:
            raise RuntimeError("Only a mesh with mesh_dim_names can be sliced")
        names = (mesh_dim_names,) if isinstance(mesh_dim_names, str) else tuple(mesh_dim_names)
        if names == self.mesh_dim_names:
            return self
        self._place()
        flattened = self._root._flattened
        return self._cut([flattened[n] if n in flattened else self._steps[self._dim(n)] for n in names], names)

    def _flatten(self, mesh_dim_name: str | None = None, backend_override: Any = None) -> DeviceMesh:
        if self.mesh_dim_names is None:
            raise RuntimeError("Only a mesh with mesh_dim_names can be flattened")
        if self.mesh_dim_names == (name := mesh_dim_name or "_".join(self.mesh_dim_names),):
            return self
        self._place()
        steps = functools.reduce(np.add.outer, self._steps).reshape(-1)
        if name in (self._root.mesh_dim_names or ()) or not np.array_equal(
            self._root._flattened.setdefault(name, steps), steps
        ):
            raise ValueError(f"The mesh already has another dimension named {name!r}")
        (flat := self._cut([steps], [name])).get_group()
        return flat

    def _unflatten(
        self, dim: int | str, mesh_sizes: Sequence[int], mesh_dim_names: Sequence[str], backend_override: Any = None
    ) -> DeviceMesh:
        at, names = self._dim(dim), self.mesh_dim_names or ()
        grid = self._steps[at].reshape(mesh_sizes)
        own = np.unravel_index(self._place()[at], grid.shape)
        lines = [_line(grid, own, axis) for axis in range(grid.ndim)]
        steps = [*self._steps[:at], *lines, *self._steps[at + 1 :]]
        (made := self._cut(steps, (*names[:at], *mesh_dim_names, *names[at + 1 :]))).get_all_groups()
        return made

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        first = device_mesh_list[0]
        if any(other._root._ranks.tobytes() != first._root._ranks.tobytes() for other in device_mesh_list):
            raise RuntimeError("Only meshes that were cut from one mesh can be combined")
        names = [name for mesh in device_mesh_list for name in mesh.mesh_dim_names or ()]
        return first._cut([steps for mesh in device_mesh_list for steps in mesh._steps], names)

    @staticmethod
    def from_group(
        group: ProcessGroup | Sequence[ProcessGroup],
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        groups = [group] if isinstance(group, ProcessGroup) else list(group)
        if mesh is None and len(groups) != 1:
            raise ValueError("A mesh of several groups needs its ranks, as `mesh`")
        ranks = groups[0]._ranks if mesh is None else mesh
        made = DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names, _init_backend=False)
        if [(each.size(), each.rank()) for each in groups] != list(zip(made.shape, made._place())):
            raise ValueError(f"The mesh {made._ranks.tolist()} does not agree with its groups")
        made._groups = dict(enumerate(groups))
        return made

    def __enter__(self) -> DeviceMesh:
        _mesh_resources.mesh_stack.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _mesh_resources.mesh_stack.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __deepcopy__(self, memo: object) -> DeviceMesh:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self.device_type, self._ranks.tolist(), self.mesh_dim_names

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._describe(state[0], np.array(state[1], np.int64), state[2])

    def __repr__(self) -> str:
        names = self.mesh_dim_names
        sizes = [f"{name}={size}" for name, size in zip(names, self.shape)] if names else map(str, self.shape)
        return f"DeviceMesh(({', '.join(sizes)}), {self.device_type!r})"


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Any = None,
) -> DeviceMesh:
    _prepare_process(device_type)
    if not 0 < (count := math.prod(mesh_shape)) <= distributed.get_world_size():
        raise RuntimeError(f"A mesh of {tuple(mesh_shape)} does not fit a world of {distributed.get_world_size()}")
    return DeviceMesh(device_type, np.arange(count).reshape(mesh_shape), mesh_dim_names=mesh_dim_names)
