"""Samplers that return a new tensor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from torchless.core import host
from torchless.core.autograd import graph
from torchless.core.dispatch import batching
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.dispatch.state import active
from torchless.core.dispatch.traits import traits
from torchless.core.forms.registry import op, op_family
from torchless.core.ops import creation, sampling
from torchless.core.primitives import writing
from torchless.core.primitives.checks import require_floats, verify
from torchless.core.primitives.pointwise import elementwise
from torchless.core.primitives.reducing import reduced
from torchless.core.random import rejection
from torchless.core.random.generator import stream_for
from torchless.core.random.philox import Philox
from torchless.core.random.twister import Twister
from torchless.core.tensor import Tensor, dtypes, empty
from torchless.core.tensor.layout import Shape, broadcast_shapes
from torchless.core.tensor.limits import finfo
from torchless.mappings.elementwise import variates

_as_weight = elementwise(variates.as_weight).of_one
_REJECTION_CHUNK = 1 << 15  # samples at a time, which bounds the temporaries
_RESERVED_WORDS = {"poisson": 20, "binomial": 42, "standard_gamma": 10, "dirichlet": 10}  # by PyTorch's CUDA kernels


def _sampled(blank: Tensor, sampler: Callable[..., Tensor], *args: Any, generator: Any) -> Tensor:
    """Fill what a factory made, which may already require a gradient."""
    if not active and blank._history is None:
        sampler(blank, *args, generator=generator)._storage.version = 0
        return blank
    blank = batching.for_noise(blank)
    with graph.grad_enabled(False):
        sampler(blank, *args, generator=generator)
    batching.all_samples(blank)._storage.version = 0
    return blank


def _into(out: Tensor, shape: Shape, sampler: Callable[..., Tensor], *args: Any, generator: Any) -> Tensor:
    """The values of a seed depend on the dtype and the strides that they are drawn for, so those are `out`'s."""
    blank = out.new_empty_strided(shape, out.stride()) if out.shape == shape else out.new_empty(shape)
    return writing.into_out(out, sampler.__name__, sampler, (blank, *args), {"generator": generator})


def _new_sample(size: Any, sampler: Function, /, *args: Any, out: Any, usual: Any = None, **options: Any) -> Tensor:
    """`usual` is the dtype if none is given. `options` are a factory's, and the generator."""
    dtype, generator = options.pop("dtype", None), options.pop("generator", None)
    if out is None:
        return _sampled(creation.empty(*size, dtype=dtype or usual, **options), sampler, *args, generator=generator)
    if dtype not in (None, out.dtype):
        raise RuntimeError(f"dtype {dtype} does not match dtype of out parameter ({out.dtype})")
    described = creation.empty(*size, dtype=out.dtype, **options)
    _into(out, described.shape, sampler, *args, generator=generator)
    return out.requires_grad_() if described.requires_grad else out


@op_family("torch.rand", "torch.randn")
def _standard(name: str, *size: Any, generator: Any = None, out: Tensor | None = None, **options: Any) -> Tensor:
    sampler = sampling.uniform_ if name == "rand" else sampling.normal_
    return _new_sample(size, sampler, generator=generator, out=out, **options)


@op_family("torch.rand_like", "torch.randn_like")
def _standard_like(name: str, input: Tensor, *, generator: Any = None, **options: Any) -> Tensor:
    sampler = sampling.uniform_ if name == "rand_like" else sampling.normal_
    return _sampled(creation.empty_like(input, **options), sampler, generator=generator)


def _bounds(name: str, given: list[Any], options: dict[str, Any]) -> list[Any]:
    bounds = [*given, *(options.pop(key) for key in ("low", "high") if key in options)]
    if len(bounds) not in (1, 2):
        raise TypeError(f"{name}() received an invalid combination of arguments - expected high, or low and high")
    return bounds


@op("torch.randint")
def randint(*args: Any, size: Any = None, generator: Any = None, out: Tensor | None = None, **options: Any) -> Tensor:
    *given, size = args if size is None else (*args, size)
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint(): argument 'size' must be tuple of ints, not {type(size).__name__}")
    bounds = _bounds("randint", given, options)
    return _new_sample([size], sampling.random_, *bounds, generator=generator, out=out, usual=dtypes.int64, **options)


@op("torch.randint_like")
def randint_like(input: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    bounds = [int(bound) if isinstance(bound, Tensor) else bound for bound in _bounds("randint_like", [*args], options)]
    return _sampled(creation.empty_like(input, **options), sampling.random_, *bounds, generator=generator)


@op("torch.randperm")
def randperm(n: int, *, generator: Any = None, out: Tensor | None = None, **options: Any) -> Tensor:
    if (n := operator.index(n)) < 0:
        raise RuntimeError(f"n must be non-negative, got {n}")

    def shuffle(blank: Tensor, generator: Any) -> Tensor:
        return sampling.fill(blank, generator, lambda stream, count, _: stream.permutation(count))

    return _new_sample([n], shuffle, generator=generator, out=out, usual=dtypes.int64, **options)


@op("torch.normal")
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Any = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Normal random numbers with the given mean and standard deviation, each a number or a tensor."""
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    if size is not None and not any(each.ndim or each.requires_grad for each in tensors):
        mean, std = (value.item() if isinstance(value, Tensor) else value for value in (mean, std))
        return _new_sample([size], sampling.normal_, mean, std, generator=generator, out=out, **options)
    if not tensors or size is not None or options:
        raise TypeError("normal() received an invalid combination of arguments - give a tensor, or numbers and a size")
    if out is None:
        return _normal(mean, std, generator=generator)
    return _into(out, broadcast_shapes(*(each.shape for each in tensors)), _normal_, mean, std, generator=generator)


def _zero_gradients(name: str) -> Function:
    """A sample stays in its parameters' graph, and gives them a gradient of zero."""

    def backward(result: Tensor, *inputs: Any, **_: Any) -> None:
        graph.record(result, name, *[(input, lambda gradient: gradient.new_zeros(gradient.shape)) for input in inputs])

    return backward


_sampler = functools.partial(primitive, random=True, batching=batching.over_leading_dims)


@_sampler(
    spelling=lambda mean, std, generator: ("normal", (mean, std), {"generator": generator}),
    backward=_zero_gradients("Normal"),
)
def _normal(mean: Any, std: Any, *, generator: Any) -> Tensor:
    """Normal random numbers with the given mean and standard deviation, each a number or a tensor."""
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    noise = empty(broadcast_shapes(*(tensor.shape for tensor in tensors)), tensors[0].dtype, tensors[0].device)
    return _normal_(noise, mean, std, generator=generator)


def _normal_(noise: Tensor, mean: Any, std: Any, *, generator: Any) -> Tensor:
    if isinstance(std, Tensor):
        if std.dtype.is_complex or (std.device.type != "meta" and not (std >= 0).all()):
            raise RuntimeError("normal expects all elements of std >= 0.0")
        sampling.normal_(noise, generator=generator).mul_(std)
    else:
        sampling.normal_(noise, 0.0, std, generator=generator)
    return noise.add_(mean)


@op("Tensor.bernoulli")
@_sampler("bernoulli.default", "bernoulli.p", backward=_zero_gradients("Bernoulli"))
def bernoulli(input: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    blank = empty(input.shape, input.dtype, input.device)
    return sampling.bernoulli_(blank, input if p is None else p, generator=generator)


@op("torch.bernoulli")
def _bernoulli_function(
    input: Tensor, p: float | None = None, *, generator: Any = None, out: Tensor | None = None
) -> Tensor:
    if out is None:
        return bernoulli(input, generator=generator) if p is None else bernoulli(input, p, generator=generator)
    return _into(out, input.shape, sampling.bernoulli_, input if p is None else p, generator=generator)


def _require_distributions(largest: Tensor) -> None:
    found = {largest.item()} if largest.numel() == 1 else {largest.min().item(), largest.max().item()}
    if math.inf in found:
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if 0 in found:
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")


def _choose_for_each(call: Function, batch: batching.Batch, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.ndim not in (1, 2):
        return NotImplemented
    return call(batch.whole(input).flatten(0, -2), *args, **kwargs).view(batch.size, *input.shape[:-1], -1)


@op("multinomial")
@traits(exact_out=True)
@_sampler("multinomial.default", batching=_choose_for_each)
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    layout = input._layout
    if layout.rank not in (1, 2):
        raise RuntimeError("prob_dist must be 1 or 2 dim")
    if not layout.dtype.is_floating_point:
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {layout.dtype._label}")
    if num_samples <= 0:
        raise RuntimeError("cannot sample n_sample <= 0 samples")
    if not replacement and num_samples > layout.shape[-1]:
        raise RuntimeError("cannot sample n_sample > prob_dist.size(-1) samples without replacement")
    if layout.shape[-1] > 1 << 24:
        raise RuntimeError("number of categories cannot exceed 2^24")
    weights, shape = graph.alias(input), (*layout.shape[:-1], num_samples)
    if layout.backend is None or not math.prod(shape):
        return empty(shape, dtypes.int64, layout.device)
    verify(_require_distributions, RuntimeError, reduced("max", _as_weight(weights), (layout.rank - 1,), layout.dtype))
    if replacement and num_samples > 1:
        rows = weights.reshape(-1, layout.shape[-1])
        return stream_for(layout.device, generator).categories(rows, num_samples).to(layout.device).view(shape)
    # The first to arrive, in a race of exponential waiting times, is a sample without replacement.
    speeds = weights / sampling.waiting_times(layout, generator)
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples)[1]


@traits(leaves_gpu=True)
def _by_rejection(
    name: str, sampler: Callable[..., np.ndarray], input: Tensor, generator: Any, dtype: dtypes.dtype, *others: Tensor
) -> Tensor:
    require_floats(name, input.dtype)

    def draw(*parameters: np.ndarray) -> np.ndarray:
        stream = stream_for(input.device, generator)
        if not isinstance(stream, Twister):
            stream = Twister(cast(Philox, stream).host_seed(_RESERVED_WORDS[name]))
        flat, result = [each.ravel() for each in parameters], np.empty(input.numel(), dtype._numpy or np.float64)
        for start in range(0, len(result), _REJECTION_CHUNK):
            part = slice(start, start + _REJECTION_CHUNK)
            result[part] = sampler(stream, *(each[part] for each in flat))
        return result

    return host.on_host(name, draw, [tensor.detach() for tensor in (input, *others)], [(input.shape, dtype)])[0]


@op("torch.poisson")
@_sampler("poisson.default", backward=_zero_gradients("Poisson"))
def poisson(input: Tensor, generator: Any = None) -> Tensor:
    return _by_rejection("poisson", rejection.poisson, input, generator, input.dtype)


@op("torch.binomial")
@_sampler("binomial.default")
def binomial(count: Tensor, prob: Tensor, generator: Any = None) -> Tensor:
    return _by_rejection("binomial", rejection.binomial, count, generator, count.dtype, prob.expand(count.shape))


@op("torch._standard_gamma")
@_sampler("_standard_gamma.default")
def _standard_gamma(input: Tensor, generator: Any = None) -> Tensor:
    result = _by_rejection("standard_gamma", rejection.gamma, input, generator, input.dtype)
    return result.clamp(min=finfo(input.dtype).tiny)


@_standard_gamma.backward
def _record_gamma(result: Tensor, input: Tensor, generator: Any = None) -> None:
    def backward(gradient: Tensor, shape: Tensor, sample: Tensor) -> Tensor:
        operands, results = [shape, sample], [(shape.shape, shape.dtype)]
        return gradient * host.on_host("standard_gamma", rejection.gamma_slope, operands, results)[0]

    graph.record(result, "StandardGamma", (input, backward, input, result))


@op("torch._sample_dirichlet")
@_sampler("_sample_dirichlet.default")
def _sample_dirichlet(input: Tensor, generator: Any = None) -> Tensor:
    parts = _by_rejection("dirichlet", rejection.gamma, input, generator, dtypes.float64)
    parts, limits = parts.clamp(min=finfo(dtypes.float64).tiny), finfo(input.dtype)
    return (parts / parts.sum(-1, keepdim=True)).to(input.dtype).clamp(limits.tiny, 1 - limits.eps / 2)
