"""Programs of views, writes and elementwise ops. Values stay small multiples of 1/16, so both sides agree exactly."""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import view_steps as steps
from execution import FLOATS, INTEGERS, fresh_names, variables

_LARGE = 8192  # torchless defers and fuses from this many elements
_KINDS = {
    steps.VIEWS: 22,
    steps.MAPS: 30,
    steps.WRITES: 20,
    steps.WRITES_WITHOUT_GRADIENTS: 2,
    steps.REDUCTIONS: 8,
    steps.LOOKUPS: 9,
    steps.INEXACT: 4,
    steps.OBSERVATIONS: 4,
    steps.REBINDINGS: 3,
}


def _overlaps(tensor: Any) -> bool:
    reach = 1
    for stride, size in sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _is_exact(tensor: Any) -> bool:
    if tensor.numel() > 1_500_000 or tensor.ndim > 6:
        return False
    sixteenths = tensor.detach().double() * 16
    return bool(((sixteenths.abs() <= 32000) & (sixteenths == sixteenths.round())).all())


class Gaps(dict[str, Any]):
    """What a step's gaps are filled with. Those that are not stored are drawn again each time."""

    def __init__(self, rng: random.Random, names: dict[str, Any], x: str, writes: bool) -> None:
        self._rng, self._names, self._tensor, self._writes = rng, names, names[x], writes
        shape = tuple(self._tensor.shape)
        rank, sizes = len(shape), shape or (1,)
        d, e = rng.randrange(len(sizes)), rng.randrange(len(sizes))
        k = rng.randint(1, max(sizes[d], 1))
        self.update(x=x, d=d, e=e, n=sizes[d], k=k, y=self._operand(), z=self._operand(), shape=shape, before=":, " * d)
        self.update(
            narrowed=(*shape[:d], k, *shape[d + 1 :]),
            order=rng.sample(range(rank), rank),
            dims=sorted(rng.sample(range(rank), rng.randint(min(rank, 1), rank))),
            subscript=", ".join(map(self._slice, shape)) or "...",
            factor=rng.choice([factor for factor in range(1, 13) if sizes[d] % factor == 0]),
            wide=f"{x}.float()" if self._tensor.is_floating_point() and self._tensor.dtype.itemsize < 4 else x,
        )

    def __missing__(self, gap: str) -> Any:
        choices: dict[str, Any] = {
            "seed": range(10**6),
            "few": range(1, 5),
            "offset": range(-2, 4),
            "flag": [False, True],
            "number": [2, 3, -1, 1, 0, 0.5, -2.0, True],
            "float_dtype": FLOATS,
            "signed_dtype": ["int64", "int32", "int16", "boolean"],
        }
        return self._rng.choice(choices[gap])

    def _slice(self, size: int) -> str:
        rng = self._rng
        start, stop = rng.randint(0, size // 3), size - rng.randint(0, size // 3)
        return rng.choice([":", ":", f"{start}:", f":{stop}", f"{start}:{stop}:{rng.randint(1, 3)}", str(start)])

    def _operand(self) -> str:
        rng, shape = self._rng, self._tensor.shape

        def fits(other: Any) -> bool:
            return other.ndim <= len(shape) and all(a in (1, b) for a, b in zip(other.shape[::-1], shape[::-1]))

        if (
            fitting := [name for name in variables(self._names, "v") if fits(self._names[name])]
        ) and rng.random() < 0.75:
            name = rng.choice(fitting)
            shares = self._names[name].untyped_storage()._cdata == self._tensor.untyped_storage()._cdata
            return rng.choice([f"{name}.clone()", f"({name} * True)"]) if shares and self._writes else name
        sizes = tuple(size if rng.random() < 0.6 else 1 for size in shape)[rng.randint(0, len(shape)) :]
        return f"whole({sizes}, {rng.choice(FLOATS + INTEGERS)}, {self['seed']})"


class _Writer:
    """Tries each line on real PyTorch, and keeps those that run and stay exact."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names = fresh_names()
        self.number: Callable[[], int] = itertools.count(1).__next__

    def attempt(self, line: str, writes: bool = False) -> bool:
        before = set(self.names)
        try:
            exec(line, self.names)
            kept = all(_is_exact(self.names[n]) for n in variables(self.names, "v") if writes or n not in before)
        except Exception:
            kept = False
        if kept:
            self.lines.append(line)
        elif writes:
            self.names = fresh_names()
            exec("\n".join(self.lines), self.names)
        else:
            for name in set(self.names) - before:
                del self.names[name]
        return kept


def _large_shape(rng: random.Random) -> tuple[int, ...]:
    total, rank = rng.choice([9000, 17000, 40000, 70000, 140000, 300000]), rng.choice([1, 2, 2, 3, 3, 4])
    shape = [max(1, int(total ** (1 / rank) * rng.choice([0.1, 0.5, 1, 1, 1.3, 2]))) for _ in range(rank - 1)]
    shape.append(max(2, total // math.prod(shape) + rng.randrange(3)))
    rng.shuffle(shape)
    if rank > 1 and rng.random() < 0.25:
        shape[0] = shape[1] = math.isqrt(shape[0] * shape[1]) + 1
    return tuple(shape)


def _add_step(rng: random.Random, writer: _Writer, leaves: list[str]) -> None:
    live = variables(writer.names, "v")
    large = [name for name in live if writer.names[name].numel() >= _LARGE] or live
    x = rng.choice(large[-3:] if rng.random() < 0.55 else large if rng.random() < 0.8 else live)
    (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
    writes = kind in (steps.WRITES, steps.WRITES_WITHOUT_GRADIENTS)
    if (
        (writes and _overlaps(writer.names[x]))
        or (kind is steps.WRITES_WITHOUT_GRADIENTS and leaves)
        or (kind is steps.REBINDINGS and (x in leaves or len(live) < 3))
    ):
        return
    line = rng.choice(kind.strip().splitlines()).format_map(Gaps(rng, writer.names, x, writes))
    if writes or kind in (steps.OBSERVATIONS, steps.REBINDINGS):
        writer.attempt(line, writes=True)
    else:
        writer.attempt(f"{'s' if kind is steps.INEXACT else 'v'}{writer.number()} = {line}")


def views(rng: random.Random) -> list[str]:
    writer, shape, with_gradients = _Writer(), _large_shape(rng), rng.random() < 0.4
    for _ in range(rng.randint(2, 3)):
        dtype = rng.choice(FLOATS if with_gradients else FLOATS + INTEGERS)
        tracked = ".requires_grad_()" * (with_gradients and rng.random() < 0.8)
        writer.attempt(f"v{writer.number()} = whole({shape}, {dtype}, {rng.randrange(10**6)}){tracked}")
    leaves = [name for name in variables(writer.names, "v") if writer.names[name].requires_grad]
    for _ in range(rng.choice([8, 15, 25, 40, 70])):
        _add_step(rng, writer, leaves)
    ends = [name for name in variables(writer.names, "v") if writer.names[name].requires_grad and name not in leaves]
    for count in range(min(len(ends), 3) if leaves else 0, 0, -1):
        terms = [f"({end} * whole({end}.shape, float32, {at})).sum()" for at, end in enumerate(rng.sample(ends, count))]
        gradients = "".join(f"g{at}, " for at in range(len(leaves)))
        call = f"torch.autograd.grad({' + '.join(terms)}, [{', '.join(leaves)}], allow_unused=True)"
        if writer.attempt(f"{gradients}= {call}", writes=True):
            break
    return writer.lines
