"""Calls an elementwise mapping on tensors: promotion, broadcasting, the result's layout, deferral and the gradient."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.autograd import graph
from torchless.core.autograd.forward import TangentOf
from torchless.core.autograd.graph import Rules, edge_to, mode, set_history
from torchless.core.dispatch.batching import Batch
from torchless.core.dispatch.primitive import Primitive, dispatch
from torchless.core.dispatch.state import active, intercepts
from torchless.core.lazy import fusion, reordering
from torchless.core.lazy.compiler_trials import make_plan
from torchless.core.lazy.generating import NUMBER_TYPES, generated
from torchless.core.lazy.plans import computes
from torchless.core.primitives import direct
from torchless.core.tensor import Tensor, deferred, devices, dtypes, math_bits, memory_formats
from torchless.core.tensor.layout import Layout, broadcast_shapes, expanded, packed, result_order
from torchless.core.tensor.shape_caches import charge, shape_cache, shape_table
from torchless.core.tensor.storage import Number, Pending, Step, View, conversion_step
from torchless.engine import signals
from torchless.engine.codegen import gradient
from torchless.engine.codegen.builder import Builder
from torchless.mappings.kernels.common.copy_loops import store
from torchless.mappings.language.declare import COMPLEX_FORMS, DECLARATIONS, OWN_GRADIENTS, Declaration
from torchless.mappings.language.formats import placeholder
from torchless.mappings.language.pairs import Value, from_parts, parts

DEFER_FROM = os.environ.get("TORCHLESS_FUSE_FROM")
"""Takes the place of each device's `fuses_from`."""


_new_tuple = tuple.__new__


class NotAnOperand(TypeError):
    """Lets an operator return NotImplemented."""


class _Elementwise:
    """A function of tensors and numbers, which is specialised for their layouts and types."""

    primitive: Any

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], Callable[..., Tensor]] = shape_table()

    def __call__(self, *operands: Any) -> Tensor:
        if active and intercepts(*operands):
            return dispatch(self.primitive, operands, {})
        key: tuple[Any, ...] = (dtypes.default,)
        for each in operands:
            key += (each._layout if isinstance(each, Tensor) else type(each),)
        return (self._calls.get(key) or self._remember(key))(*operands)

    def of_one(self, input: Any) -> Tensor:
        """The same as a call, and quicker."""
        if active:
            return self(input)
        key = dtypes.default, input._layout if isinstance(input, Tensor) else type(input)
        return (self._calls.get(key) or self._remember(key))(input)

    def of_two(self, input: Any, other: Any) -> Tensor:
        if active:
            return self(input, other)
        first = input._layout if isinstance(input, Tensor) else type(input)
        key = dtypes.default, first, other._layout if isinstance(other, Tensor) else type(other)
        return (self._calls.get(key) or self._remember(key))(input, other)

    def of_three(self, first: Any, second: Any, third: Any) -> Tensor:
        if active:
            return self(first, second, third)
        key = (
            dtypes.default,
            first._layout if isinstance(first, Tensor) else type(first),
            second._layout if isinstance(second, Tensor) else type(second),
            third._layout if isinstance(third, Tensor) else type(third),
        )
        return (self._calls.get(key) or self._remember(key))(first, second, third)

    def for_operands(self, count: int) -> Callable[..., Tensor]:
        return {1: self.of_one, 2: self.of_two, 3: self.of_three}.get(count, self.__call__)  # type: ignore[return-value]

    def _remember(self, key: tuple[Any, ...]) -> Callable[..., Tensor]:
        charge()
        call = self._calls[key] = self._prepare(key[1:])
        return call

    def _prepare(self, signatures: Sequence[Any]) -> Callable[..., Tensor]:
        raise NotImplementedError


class Formula(_Elementwise):
    """A step, with the dtype of each operand, from which its gradients follow."""

    def __init__(self, step: Step, operand_dtypes: Sequence[dtypes.dtype], addends: Sequence[int] = ()) -> None:
        """The result's gradient is also that of the operands at `addends`."""
        super().__init__()
        self.step, self.operand_dtypes, self.addends = step, operand_dtypes, addends
        self.__name__ = "elementwise_gradient"
        self.aten = ""  # the op that takes the same operands, if there is one
        self.aten_gradients: dict[int, str] = {}  # the same for some operands' gradients

    @functools.cache  # noqa: B019  (formulas are themselves cached for good)
    @signals.held()  # tinygrad builds its rules on first use
    def gradient(self, wanted: int, dtype: dtypes.dtype | None = None) -> tuple[Callable[..., Tensor], list[int]]:
        """The formula for one operand's gradient, and which of (gradient, result, *operands) it takes."""
        if wanted in self.addends and dtype is None:
            return graph.unchanged, [0]
        all_dtypes = [self.step.dtype, self.step.dtype, *self.operand_dtypes]

        def derive(k: Builder | None, values: list[Value]) -> Value:
            seed, stored, *operands = (
                from_parts([gradient.distinct(part) for part in parts(value)]) for value in values
            )
            result = parts(self.step.compute(k, operands))
            stand_ins = dict(zip(result, parts(stored), strict=False))
            seeds = list(zip(result, parts(seed), strict=False))
            return from_parts(gradient.pull_back(seeds, parts(operands[wanted]), OWN_GRADIENTS, stand_ins))

        blanks = [placeholder(dtype._format, position) for position, dtype in enumerate(all_dtypes)]
        traced = parts(derive(None, blanks))
        is_read = [any(gradient.depends_on(traced, part) for part in parts(blank)) for blank in blanks]
        used = [at for at in range(len(blanks)) if not at or is_read[at]]

        def compute(k: Builder | None, values: list[Value]) -> Value:
            given = dict(zip(used, values, strict=True))
            return derive(k, [given.get(position, blank) for position, blank in enumerate(blanks)])

        step = Step(f"d{wanted}{dtype or ''}({self.step.key})", compute, dtype or all_dtypes[wanted + 2])
        formula = Formula(step, [all_dtypes[position] for position in used])
        formula.aten = self.aten_gradients.get(wanted, "")
        return formula.for_operands(len(used)), used

    def _prepare(self, signatures: Sequence[Any]) -> Callable[..., Tensor]:
        return _formula_call(self, *signatures).run

    @functools.cached_property
    def primitive(self) -> Primitive:
        return _primitive(
            self, lambda operands: (_formula_call(self, *map(_signature, operands)), operands), spelling=self._spelling
        )

    def _spelling(self, *operands: Any) -> Any:
        is_uniform = all(operand.dtype is self.step.dtype for operand in operands if isinstance(operand, Tensor))
        return (self.aten, operands, {}) if self.aten and is_uniform and not self.step.dtype.is_complex else None


def _primitive(function: Any, prepared: Callable[..., tuple[BoundFormula, Sequence[Any]]], **rules: Any) -> Primitive:
    """`prepared(operands)` gives the bound formula for some operands, and those of them that are not None."""

    def backward(result: Tensor, *operands: Any) -> None:
        call, given = prepared(operands)
        call.record(result, given)

    def forward(_: Any, tangent_of: TangentOf, result: Tensor, *operands: Any) -> Any:
        call, given = prepared(operands)
        return call.tangent(tangent_of, result, given)

    return Primitive(function, (), backward, forward, tags=("pointwise",), **{"batching": _broadcast, **rules})


def _broadcast(function: Callable[..., Tensor], batch: Batch, *operands: Any) -> Tensor:
    layouts = [operand._layout for operand in operands if isinstance(operand, Tensor)]
    rank = max([len(layout.shape) for layout in layouts])
    wholes = [batch.aligned(operand, rank) for operand in operands]
    for layout in layouts:
        if layout.device is not layouts[0].device:  # a CPU sample without dimensions joins any device
            device = _place(layouts)[1]
            wholes = [whole.to(device) if batch.owns(each) else whole for whole, each in zip(wholes, operands)]
            break
    return function(*wholes)


@functools.cache
def _applying_bits(step: Step, bits: tuple[int, ...]) -> Step:
    """`step` on the memory of operands that have these conjugate and negative bits."""

    def shown(value: Any, flags: int) -> Value:
        value = value.conj() if flags & math_bits.CONJUGATE else value
        return -value if flags & math_bits.NEGATIVE else value

    return Step(f"bits{bits}({step.key})", lambda k, values: step.compute(k, [*map(shown, values, bits)]), step.dtype)


class BoundFormula:
    """A formula on operands of given layouts; a number's place has None. `run` takes the operands."""

    def __init__(self, formula: Formula, name: str | None, layouts: Sequence[Layout | None], result: Layout) -> None:
        """Without a `name`, autograd is not told."""
        self.formula, self.name, self.result = formula, name, result
        self.label = graph.label(name) if name and result.dtype._kind in "fc" else None
        self._backward: dict[int, tuple[Any, ...]] = {}
        self.views = [layout and expanded(layout.plain, result.shape) for layout in layouts]
        bits = tuple(layout.math_bits if layout else 0 for layout in layouts)
        self.step = _applying_bits(formula.step, bits) if any(bits) else formula.step
        is_reordered = result.contiguous and any(map(reordering.is_channels_last, filter(None, self.views)))
        self.order = reordering.CHANNELS_LAST if is_reordered else None
        self.largest_kept = 8 * max(result.nbytes, 1 << 20)  # a small view must not keep a large storage alive
        self.number_types = [NUMBER_TYPES[dtype._kind] for dtype in formula.operand_dtypes]
        # A step that the GPU cannot compute is not deferred: its reader's kernel would have to move to the CPU too.
        self.immediate = result.backend is not None and (
            result.numel < int(DEFER_FROM or result.backend.fuses_from)
            or not computes(result.backend, result.dtype, *formula.operand_dtypes)
        )

    @functools.cached_property
    def run(self) -> Callable[..., Tensor]:
        is_complex = any(dtype.is_complex for dtype in self.formula.operand_dtypes)
        return self.direct() if self.immediate and self.result.numel and not is_complex else self._run_later

    def direct(self) -> Callable[..., Tensor]:
        """The short way for small tensors: one plan, with nothing folded in."""
        entries = [view or dtype for view, dtype in zip(self.views, self.formula.operand_dtypes, strict=True)]
        recipe = (self.result, *entries, (self.step, *range(1, len(entries) + 1)))
        arguments = ((0, None), (len(recipe) - 1, self.result.shape))
        plan = make_plan(store, recipe, arguments, len(self.result.shape), None, ())
        numbers = [None if view else convert for view, convert in zip(self.views, self.number_types, strict=True)]
        return direct.function(plan, self.result, numbers, self.record)

    def _run_later(self, *operands: Any) -> Tensor:
        layout = self.result
        result = deferred(layout)
        if layout.backend is None or not layout.numel:
            self.record(result, operands)
            return result
        now, tracked = self.immediate, False
        sources: list[Any] = [*operands]
        for position, view in enumerate(self.views):
            operand = operands[position]
            if view is None:
                number = self.number_types[position](operand), self.formula.operand_dtypes[position]
                sources[position], tracked = _new_tuple(Number, number), tracked or isinstance(operand, Tensor)
                continue
            storage = operand._storage
            tracked = tracked or storage.tracked
            if storage.exposed:
                sources[position], is_volatile = self._exposed_source(operand, view)
                storage, now = sources[position][0], now or is_volatile
            else:
                sources[position] = storage, view, operand._offset
            now = now or storage.nbytes > self.largest_kept
        fusion.defer(result._storage, Pending(self.step, layout, sources, self.order))
        if now:
            fusion.materialise(result._storage)
        if tracked:
            self.record(result, operands)
        return result

    def _exposed_source(self, operand: Tensor, view: Layout) -> tuple[View, bool]:
        """What the step reads, and whether outside code may change that."""
        layout = operand._layout
        unpacks = layout.dtype.itemsize == 1 and layout.numel * 2 <= self.result.nbytes
        if unpacks and operand._storage.is_left_to_us():
            return (operand._storage, view, operand._offset), False
        if unpacks or layout.numel * 16 <= view.numel:
            copy = _snapshot(layout.plain)(operand)
            return (copy._storage, expanded(copy._layout, view.shape), 0), False
        return (operand._storage, view, operand._offset), True

    def record(self, result: Tensor, operands: Sequence[Any]) -> None:
        if self.label is None or not mode.enabled:
            return
        edges: tuple[Any, ...] = ()
        needed = 0
        for operand in operands[::-1]:  # see `graph.edges_to`
            needed += needed
            if isinstance(operand, Tensor) and (
                operand._history is not None or (operand._base is not None and graph.requires_grad(operand))
            ):
                edges, needed = (edge_to(operand), *edges), needed + 1
        if needed:
            rules, sources, held, numbers = self._backward.get(needed) or self._plan_backward(needed, result, operands)
            saved = [*map((result, *operands).__getitem__, sources)] if sources else ()
            set_history(result, node := Rules(self.label, edges, rules, saved, held, result))
            if numbers:
                node.numbers = numbers

    def _plan_backward(self, needed: int, result: Tensor, operands: Sequence[Any]) -> tuple[Any, ...]:
        """For the operands whose bits are set: the node's rules, which of (result, *operands) it saves, and where
        there are tensors and real numbers among those.
        """
        found = [self.formula.gradient(at) for at in range(len(operands)) if needed >> at & 1]
        sources = [*dict.fromkeys(at - 1 for _, used in found for at in used[1:])]
        table = tuple(
            (position, function, tuple(sources.index(at - 1) for at in used[1:]))
            for position, (function, used) in enumerate(found)
        )
        held = graph.tensor_positions([(result, *operands)[at] for at in sources])
        numbers = tuple(
            at for at, source in enumerate(sources) if at not in held and self.number_types[source - 1] is float
        )
        rules = table if len(table) > 1 else table[0][1]
        return self._backward.setdefault(needed, (rules, sources, held, numbers))

    def tangent(self, tangent_of: TangentOf, result: Tensor, operands: Sequence[Any]) -> Any:
        """For real values the Jacobian is diagonal, so the formulas that pull gradients back also push tangents."""
        if self.name is None:
            return None
        if result.dtype.is_complex or any(dtype.is_complex for dtype in self.formula.operand_dtypes):
            return NotImplemented
        total = None
        for position, operand in enumerate(operands):
            if (tangent := tangent_of(operand)) is not None:
                formula, used = self.formula.gradient(position, result.dtype)
                others = [result if at == 1 else operands[at - 2] for at in used[1:]]
                term = formula(tangent.to(result.device, result.dtype), *others)
                total = term if total is None else total + term
        return total


def _signature(operand: Any) -> Any:
    return operand._layout if isinstance(operand, Tensor) else type(operand)


def _place(signatures: Sequence[Any]) -> tuple[list[Layout | None], devices.device]:
    """The operands' layouts and the result's device. A CPU tensor without dimensions joins any device, as a number."""
    layouts = [signature if isinstance(signature, Layout) else None for signature in signatures]
    places = [layout.device for layout in layouts if layout and (layout.shape or layout.device is not devices.CPU)]
    device = places[0] if places else devices.CPU
    devices.require_same(device, *places)
    return [layout if layout and layout.device is device else None for layout in layouts], device


def _result_layout(layouts: Sequence[Layout | None], dtype: dtypes.dtype, device: devices.device) -> Layout:
    tensors = [layout for layout in layouts if layout]
    shape = broadcast_shapes(*(layout.shape for layout in tensors))
    return packed(shape, dtype, device, result_order([expanded(layout, shape) for layout in tensors]))


@shape_cache
def _formula_call(formula: Formula, *signatures: Any) -> BoundFormula:
    layouts, device = _place(signatures)
    return BoundFormula(formula, "Gradient", layouts, _result_layout(layouts, formula.step.dtype, device))


class Pointwise(_Elementwise):
    """A mapping as a function of tensors and numbers, with its keyword-only options fixed."""

    def __init__(
        self, declaration: Declaration, options: dict[str, Any], check: Callable[..., None] | None = None
    ) -> None:
        """`check` may refuse the operands' dtypes. It runs once for each kind of call."""
        super().__init__()
        self.declaration, self.options, self._check = declaration, options, check
        code = inspect.unwrap(declaration.function).__code__
        self.parameters = code.co_varnames[: code.co_argcount]
        self.name = self.__name__ = declaration.function.__name__
        self._formulas: dict[tuple[Any, ...], Formula] = {}

    @functools.cached_property
    def primitive(self) -> Primitive:
        return _primitive(self, self._prepared, spelling=self._spelling, batching=self._batched)

    def _prepared(self, operands: Sequence[Any]) -> tuple[BoundFormula, Sequence[Any]]:
        given = {name: operand for name, operand in zip(self.parameters, operands) if operand is not None}
        return self._known_call(dtypes.default, tuple(given), *map(_signature, given.values())), [*given.values()]

    def bound(self, *signatures: Any) -> BoundFormula:
        """Each is a tensor's layout or a number's type."""
        return self._known_call(dtypes.default, self.parameters, *signatures)

    @shape_cache
    def _known_call(self, default: dtypes.dtype, names: tuple[str, ...], *signatures: Any) -> BoundFormula:
        return self._prepare_given(list(names), signatures)

    def _spelling(self, *operands: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        """By keyword, so that only an ATen op whose arguments have the mapping's names can match."""
        named = dict(zip(self.parameters, operands)) | self.options | dict(self.declaration.aten_options)
        is_special = any(name.startswith("torch.special.") for name in self.declaration.names[:1])
        return self.declaration.aten or "special_" * is_special + self.name, (), named

    def _batched(self, function: Any, batch: Batch, *operands: Any) -> Tensor:
        """A sample without dimensions has less say in promotion than its batch would, so it is converted first."""
        scalars = [at for at, operand in enumerate(operands) if batch.owns(operand) and not operand._layout.shape]
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        if not scalars or len({tensor._layout.dtype for tensor in tensors}) == 1:
            return _broadcast(function, batch, *operands)
        given = {name: operand for name, operand in zip(self.parameters, operands) if operand is not None}
        common = self._common_dtype(list(given), list(map(_signature, given.values())))
        converted = list(operands)
        for at in scalars:
            if self.parameters[at] not in self.declaration.masks:
                converted[at] = batch.sample(batch.whole(operands[at]).to(common))
        return _broadcast(function, batch, *converted)

    def _prepare(self, signatures: Sequence[Any]) -> Callable[..., Tensor]:
        given = {name: each for name, each in zip(self.parameters, signatures, strict=True) if each is not type(None)}
        if len(given) == len(signatures):
            return self._prepare_given(list(given), signatures).run
        if signatures[0] is type(None) or not self._may_omit(set(self.parameters) - set(given)):
            raise NotAnOperand(f"{self.name}(): an operand must be a Tensor or a number, not NoneType")
        call = self._prepare_given(list(given), list(given.values()))
        return lambda *operands: call.run(*[operand for operand in operands if operand is not None])

    def _may_omit(self, names: set[str]) -> bool:
        annotations = inspect.get_annotations(inspect.unwrap(self.declaration.function))
        return all("None" in str(annotations[name]) or "Optional" in str(annotations[name]) for name in names)

    def _prepare_given(self, names: list[str], signatures: Sequence[Any]) -> BoundFormula:
        if self._check is not None:
            self._check(*(each.dtype if isinstance(each, Layout) else dtypes.of_number(each) for each in signatures))
        common = self._common_dtype(names, signatures)
        layouts, device = _place(signatures)
        masks = self.declaration.masks
        given = tuple(
            layout.dtype if layout else dtypes.bool if name in masks else dtypes.opmath(common)
            for name, layout in zip(names, layouts, strict=True)
        )
        # Numbers, and tensors without dimensions, may be more precise than the dtype that the others decide.
        rounded = names if self.declaration.rounds_numbers is True else self.declaration.rounds_numbers or ()
        exact = tuple(
            name not in rounded and not (layout and layout.shape) for name, layout in zip(names, layouts, strict=True)
        )
        key = (tuple(names), given, exact, common)
        if key not in self._formulas:
            self._formulas[key] = self._formula(*key)
        formula = self._formulas[key]
        name = (self.declaration.aten or self.name) if self.declaration.differentiable else None
        return BoundFormula(formula, name, layouts, _result_layout(layouts, formula.step.dtype, device))

    def _require_tensors(self, names: list[str], signatures: Sequence[Any]) -> None:
        numbers = [at for at, signature in enumerate(signatures) if not isinstance(signature, Layout)]
        rule = self.declaration.numbers if len(names) > 1 else "none"
        if {"not all": len(numbers) == len(names), "not first": 0 in numbers, "none": numbers}.get(rule):
            name, given = names[numbers[0]], signatures[numbers[0]].__name__
            raise NotAnOperand(f"{self.name}(): argument '{name}' must be Tensor, not {given}")

    def _common_dtype(self, names: list[str], signatures: Sequence[Any]) -> dtypes.dtype:
        declaration = self.declaration
        groups: tuple[list[dtypes.dtype], ...] = [], [], []
        for name, signature in zip(names, signatures, strict=True):
            is_tensor = isinstance(signature, Layout)
            if (dtype := signature.dtype if is_tensor else dtypes.of_number(signature)) is None:
                raise NotAnOperand(f"{self.name}(): argument '{name}' must be Tensor, not {signature.__name__}")
            if name in declaration.masks and dtype not in (dtypes.bool, dtypes.uint8):
                raise RuntimeError(f"{self.name} expected {name} to hold booleans, not values of {dtype._label}")
            if name not in declaration.masks and name not in declaration.parameters:
                groups[2 if not is_tensor else 0 if signature.shape else 1].append(dtype)
        self._require_tensors(names, signatures)
        common = dtypes.result_type(*groups)
        if declaration.promote == "float" and common._kind in "bi":
            common = dtypes.default
        accepted = common._kind in declaration.kinds or (common.is_complex and declaration.function in COMPLEX_FORMS)
        if not accepted or (common.is_floating_point and common.itemsize == 1 and not declaration.takes_float8):
            raise NotImplementedError(f"\"{self.name}\" not implemented for '{common._label}'")
        return common

    def _formula(
        self, names: Sequence[str], given: Sequence[dtypes.dtype], exact: Sequence[bool], common: dtypes.dtype
    ) -> Formula:
        declaration, format = self.declaration, common._format
        function = (common.is_complex and COMPLEX_FORMS.get(declaration.function)) or declaration.function

        def promoted(k: Builder | None, value: Value, position: int) -> Value:
            if names[position] in declaration.masks:
                return dtypes.bool._format.widen(value)
            value = format.widen(value)
            if k is not None and not exact[position] and given[position] is not common:
                rounded = format.round(value, k.native_half)
                if rounded is not value:
                    return from_parts(list(map(gradient.straight_through, parts(value), parts(rounded))))
            return value

        def compute(k: Builder | None, values: list[Value]) -> Value:
            operands = {name: promoted(k, values[position], position) for position, name in enumerate(names)}
            return function(*map(operands.get, self.parameters), **self.options)

        result = {"same": common, "real": common.to_real(), "complex": common.to_complex()}.get(declaration.result)
        addends = [at for at, name in enumerate(names) if name in declaration.addends]
        key = f"{declaration.function.__module__}.{self.name}{names}{self.options}{given}{exact}{common}"
        formula = Formula(Step(key, compute, result or dtypes.BY_NAME[declaration.result]), given, addends)
        factors = [at for at, name in enumerate(names) if name in declaration.factors]
        formula.aten_gradients = dict.fromkeys(factors, declaration.aten or self.name)
        return formula


@functools.cache
def elementwise(mapping: Callable[..., Any], **options: Any) -> Pointwise:
    """The function of tensors that a `@pointwise` mapping defines. It takes every operand, by position."""
    return Pointwise(DECLARATIONS[mapping], options)


@functools.cache
def conversion(source: dtypes.dtype, target: dtypes.dtype) -> Formula:
    return Formula(conversion_step(source, target), [source], [0])


@shape_cache
def _copy_call(source: Layout, result: Layout) -> BoundFormula:
    call = BoundFormula(conversion(source.dtype, result.dtype), "ToCopy", [source], result)
    # Layerwise casting widens each float8 parameter for one call, and then narrows it again. Neither needs a launch.
    if result.backend is not None and not result.backend.is_host and source.strides == result.strides:
        if _holds_float8(result.dtype, source.dtype):
            call.immediate = False
        elif _holds_float8(source.dtype, result.dtype) and source.shape == result.shape:
            call.run = functools.partial(_narrowed, call.run, result)
    return call


def _holds_float8(wide: dtypes.dtype, narrow: dtypes.dtype) -> bool:
    is_float8 = narrow._name.startswith(("float8_e4", "float8_e5"))
    return is_float8 and wide in (dtypes.float16, dtypes.bfloat16, dtypes.float32)


def _narrowed(convert: Callable[[Tensor], Tensor], layout: Layout, source: Tensor) -> Tensor:
    """Values that are still to be widened from float8 are only copied."""
    storage, widening = source._storage, conversion_step(layout.dtype, source._layout.dtype)
    with fusion.lock:
        pending = storage.pending
        is_round_trip = pending is not None and pending.step is widening and pending.layout is source._layout
        if pending and is_round_trip and not fusion.observers and not graph.tracking(source):
            return generated(layout, conversion_step(layout.dtype, layout.dtype), (*pending.operands[0],))
    return convert(source)


def copied(source: Tensor, layout: Layout) -> Tensor:
    """The values of `source`, broadcast and converted, in a new dense tensor on the same device."""
    if active and intercepts(source):
        return _copied_by_primitives(source, layout)
    return _copy_call(source._layout, layout).run(source)


@shape_cache
def converter(source: Layout, dtype: dtypes.dtype) -> Callable[[Tensor], Tensor]:
    """`copied` to another dtype, in the same order in memory, for a tensor that nothing intercepts."""
    return _copy_call(source, memory_formats.like(source, dtype, source.device)).run


def relaid(stored: Tensor, layout: Layout) -> Tensor:
    """`copied` for a new tensor that nothing else leads to. A GPU keeps a large one in the order that it has."""
    given = stored._layout
    is_whole = given.dtype is layout.dtype and given.dense and given.nbytes == stored._storage.nbytes
    is_on_gpu = layout.backend is not None and not layout.backend.is_host
    if is_whole and is_on_gpu and not _copy_call(given, layout).immediate:
        return reordering.reordered(stored, layout)
    return stored if given is layout else copied(stored, layout)


def in_order(source: Tensor, order: Sequence[int]) -> Tensor:
    """Without gaps or bits, and with its dimensions in `order` in memory. It is copied only if need be."""
    layout = source._layout
    if layout.is_packed(order) and not layout.math_bits:
        return source
    return copied(source, packed(layout.shape, layout.dtype, layout.device, tuple(order)))


def unstored(source: Tensor, dtype: dtypes.dtype) -> Tensor:
    """`source` as `dtype`, for kernels that are launched before the op returns. Each converts it in passing, together
    with the elementwise work on it, even if `source` is exposed. No pending result of that work may outlive the op.
    """
    layout = source._layout
    if layout.dtype is dtype and not source._storage.exposed:
        return source
    if layout.backend is None or (active and intercepts(source)) or graph.tracking(source):
        return source.to(dtype)
    call = _copy_call(layout, memory_formats.like(layout, dtype, layout.device))
    if call.immediate:
        return source.to(dtype)
    result = generated(call.result, call.step, (source._storage, call.views[0], source._offset))
    if (pending := result._storage.pending) is not None:
        pending.free = True  # converting again costs less than storing
    return result


def _copied_by_primitives(source: Tensor, layout: Layout) -> Tensor:
    source = source if source.shape == layout.shape else source.expand(layout.shape)
    for format in (memory_formats.contiguous_format, memory_formats.preserve_format):
        if memory_formats.like(source._layout, layout.dtype, layout.device, format).strides == layout.strides:
            if source.dtype is layout.dtype:
                return source.clone(memory_format=format)
            return source.to(layout.dtype, memory_format=format)
    return source.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype).copy_(source)


@shape_cache
def _snapshot(layout: Layout) -> Callable[..., Tensor]:
    copy = packed(layout.shape, layout.dtype, layout.device)
    return BoundFormula(conversion(layout.dtype, layout.dtype), None, [layout], copy).direct()
