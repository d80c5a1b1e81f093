"""The ways to cut a module, and to place what goes in and out of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, distribute_tensor


def _placed(value: Any, mesh: DeviceMesh, given: Any, wanted: Any, local: bool) -> Any:
    """A plain tensor is taken to lie as `given`. With None for that, the value is left alone."""
    if given is None:
        return value
    if not isinstance(value, Tensor):
        raise AssertionError(f"A layout was given for a value that is no tensor, but {type(value).__name__}")
    value = value if isinstance(value, DTensor) else DTensor.from_local(value, mesh, [given])
    value = value if wanted is None else value.redistribute(placements=[wanted])
    return value.to_local() if local else value


def _all_placed(values: Any, mesh: DeviceMesh, given: Any, wanted: Any, local: bool) -> tuple[Any, ...]:
    if len(values) != len(given):
        raise ValueError(f"There are {len(given)} layouts for {len(values)} values")
    return tuple(_placed(value, mesh, own, other, local) for value, own, other in zip(values, given, wanted))


def _paired(given: Any, wanted: Any) -> tuple[Any, Any]:
    given, wanted = ((each,) if isinstance(each, Placement) else each for each in (given, wanted))
    if given is not None and (wanted is None or len(given) != len(wanted)):
        raise AssertionError("There must be as many desired layouts as layouts")
    return given, wanted


class ParallelStyle(ABC):
    src_data_rank: int | None = 0

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module: ...


class _WeightStyle(ParallelStyle):
    """Libraries override the methods whose names end in `_fn`."""

    _defaults: tuple[Placement, Placement]  # of the input and the output
    _linear: Mapping[str, Placement]
    _embedding: Placement
    _linear_input: Placement

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts = (input_layouts or self._defaults[0],)
        self.output_layouts = (output_layouts or self._defaults[1],)
        self.desired_input_layouts, self.use_local_output = (self._linear_input,), use_local_output

    def _cut(self, module: nn.Module, mesh: DeviceMesh, placements: Mapping[str, Placement]) -> None:
        for name, param in list(module.named_parameters(recurse=False)):
            placement = placements.get(name, placements["weight"])
            cut = distribute_tensor(param, mesh, [placement], src_data_rank=self.src_data_rank)
            module.register_parameter(name, nn.Parameter(cut, param.requires_grad))

    def _partition_linear_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        self._cut(module, device_mesh, self._linear)

    def _partition_embedding_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        self._cut(module, device_mesh, {"weight": self._embedding})

    @staticmethod
    def _prepare_input_fn(layouts: Any, desired: Any, module: nn.Module, inputs: Any, device_mesh: DeviceMesh) -> Any:
        return _placed(inputs[0], device_mesh, layouts[0], desired[0], local=False)

    @staticmethod
    def _prepare_output_fn(layouts: Any, local: bool, module: nn.Module, outputs: Any, device_mesh: DeviceMesh) -> Any:
        return _placed(outputs, device_mesh, layouts[0], layouts[0], local)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, nn.Linear | nn.Embedding):
            raise NotImplementedError(f"{type(self).__name__} cuts only nn.Linear and nn.Embedding")
        is_linear = isinstance(module, nn.Linear)
        desired = self.desired_input_layouts if is_linear else (Replicate(),)
        return distribute_module(
            module,
            device_mesh,
            self._partition_linear_fn if is_linear else self._partition_embedding_fn,
            lambda *call: self._prepare_input_fn(self.input_layouts, desired, *call),
            lambda *call: self._prepare_output_fn(self.output_layouts, self.use_local_output, *call),
        )


class ColwiseParallel(_WeightStyle):
    """Each rank computes some of the output's features."""

    _defaults, _linear_input = (Replicate(), Shard(-1)), Replicate()
    _linear, _embedding = {"weight": Shard(0)}, Shard(1)


class RowwiseParallel(_WeightStyle):
    """Each rank takes some of the input's features, or some of an embedding's rows."""

    _defaults, _linear_input = (Shard(-1), Replicate()), Shard(-1)
    _linear, _embedding = {"weight": Shard(1), "bias": Replicate()}, Shard(0)


class SequenceParallel(ParallelStyle):
    """The module is replicated, and each rank gives it a part of the sequence."""

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding, self.use_local_output = (Shard(sequence_dim),), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        (shard,) = self.sequence_sharding
        return distribute_module(
            module,
            device_mesh,
            None,
            lambda _, inputs, mesh: _placed(inputs[0], mesh, shard, shard, local=False),
            lambda _, output, mesh: output.to_local() if self.use_local_output else output,
        )


class PrepareModuleInput(ParallelStyle):
    def __init__(
        self,
        *,
        input_layouts: Any = None,
        desired_input_layouts: Any = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _paired(input_layouts, desired_input_layouts)
        self.input_kwarg_layouts, self.desired_input_kwarg_layouts = _paired(
            input_kwarg_layouts or {}, desired_input_kwarg_layouts or {}
        )
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            local, given, wanted = self.use_local_output, self.input_kwarg_layouts, self.desired_input_kwarg_layouts
            if self.input_layouts is not None:
                args = _all_placed(args, device_mesh, self.input_layouts, self.desired_input_layouts, local)
            return args, {k: _placed(v, device_mesh, given.get(k), wanted.get(k), local) for k, v in kwargs.items()}

        module.register_forward_pre_hook(prepare, with_kwargs=True)
        return module


class PrepareModuleOutput(ParallelStyle):
    def __init__(self, *, output_layouts: Any, desired_output_layouts: Any, use_local_output: bool = True) -> None:
        self.output_layouts, self.desired_output_layouts = _paired(output_layouts, desired_output_layouts)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, args: Any, output: Any) -> Any:
            outputs, local = output if isinstance(output, tuple) else (output,), self.use_local_output
            outputs = _all_placed(outputs, device_mesh, self.output_layouts, self.desired_output_layouts, local)
            return outputs[0] if len(outputs) == 1 else outputs

        module.register_forward_hook(prepare)
        return module


class PrepareModuleInputOutput(ParallelStyle):
    def __init__(
        self,
        *,
        output_layouts: Any,
        desired_output_layouts: Any,
        use_local_input: bool = False,
        use_local_output: bool = True,
        **input_layouts: Any,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(use_local_output=use_local_input, **input_layouts)
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.prepare_module_output._apply(self.prepare_module_input._apply(module, device_mesh), device_mesh)
