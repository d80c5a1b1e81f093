"""Programs of one heavy op on operands in odd layouts, with or without its gradients."""

import math
import random
from collections.abc import Sequence

from execution import FLOATS


class _Layer:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._lines: list[str] = []
        self._leaves: list[str] = []
        self.dtype, self._with_gradients = rng.choice([*FLOATS, "float16", "bfloat16"]), rng.random() < 0.55

    def normal(self, shape: object, scale: float = 1.0) -> str:
        return f"normal({shape}, {self.dtype}, {self._rng.randrange(10**6)}, {scale:.4g})"

    def operand(self, name: str, shape: Sequence[int], scale: float = 1.0) -> None:
        rng, rank, stored, view = self._rng, len(shape), list(shape), ""
        layout = rng.choice(["plain"] * 3 + ["permuted", "channels last", "sliced", "strided", "expanded"])
        dim = rng.randrange(rank)
        if layout in ("permuted", "channels last") and rank > 1:
            order = rng.sample(range(rank), rank) if layout == "permuted" else [0, *range(2, rank), 1]
            stored, view = [shape[at] for at in order], f".permute({[order.index(at) for at in range(rank)]})"
        elif layout == "sliced":
            stored[dim], view = shape[dim] + 3, f".narrow({dim}, {rng.randint(0, 3)}, {shape[dim]})"
        elif layout == "strided":
            stored[dim], view = shape[dim] * 2, f"[{':, ' * dim}::2]"
        elif layout == "expanded" and rank > 2:
            stored[0], view = 1, f".expand({list(shape)})"
        tracked = self._with_gradients and rng.random() < 0.85
        self._leaves += [f"{name}_"] * tracked
        self._lines.append(f"{name}_ = {self.normal(stored, scale)}" + ".requires_grad_()" * tracked)
        self._lines.append(
            f"{name} = " + rng.choice([f"{name}_{view}"] * 3 + [f"({name}_ * 2){view}", f"-{name}_{view}"])
        )

    def finish(self, expression: str) -> list[str]:
        self._lines.append(f"s0 = {expression}")
        if self._leaves:
            expanded = "torch.ones((), device=DEVICE).expand(s0.shape)"
            reversed_ = f"{self.normal('s0.shape[::-1]')}.permute(*range(s0.ndim)[::-1])"
            given = self._rng.choice([self.normal("s0.shape")] * 3 + [expanded, reversed_])
            gradients = "".join(f"g{at}, " for at in range(len(self._leaves)))
            self._lines.append(
                f"{gradients}= torch.autograd.grad(s0, [{', '.join(self._leaves)}], {given}.to(s0.dtype))"
            )
        return self._lines


def conv(rng: random.Random) -> list[str]:
    layer, kind = _Layer(rng), rng.choice(["3x3", "3x3", "any", "any", "depthwise", "1x1", "transposed"])
    rank = 2 if kind == "3x3" else rng.choice([1, 2, 2, 2, 2, 3])

    def each(*choices: int) -> tuple[int, ...]:
        return tuple(rng.choice(choices) for _ in range(rank))

    groups, inputs, outputs = (
        rng.choice([1, 1, 2, 3]),
        rng.choice([1, 3, 8, 17, 32]),
        rng.choice([1, 3, 16, 17, 31, 48]),
    )
    kernel = each(1, 2, 3, 3, 4, 5, 7) if rank < 3 else each(1, 2, 3)
    stride, dilation, padding = each(1, 1, 2, 3), each(1, 1, 1, 2, 3), each(0, 1, 1, 2, 5)
    if kind == "3x3":
        groups, inputs, kernel, stride, dilation = 1, rng.choice([16, 17, 24, 33, 64, 130]), each(3), each(1), each(1)
    elif kind == "1x1":
        groups, kernel, padding, stride = 1, each(1), each(0), rng.choice([stride, each(1), each(1)])
    elif kind == "depthwise":
        groups, inputs, outputs = rng.choice([5, 16, 33]), 1, rng.choice([1, 1, 2])
    sizes = each(*{1: [50, 777, 4099], 2: [2, 3, 7, 16, 19, 33, 62, 101], 3: [3, 5, 12, 21]}[rank])
    channels = (groups * inputs, outputs) if kind == "transposed" else (groups * outputs, inputs)
    layer.operand("x", (rng.randint(1, 3), groups * inputs, *sizes))
    layer.operand("w", (*channels, *kernel), (inputs * math.prod(kernel)) ** -0.5)
    if bias := "b" if rng.random() < 0.7 else None:
        layer.operand("b", [groups * outputs])
    if kind == "transposed":
        extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation)]
        return layer.finish(
            f"F.conv_transpose{rank}d(x, w, {bias}, {stride}, {padding}, {extra}, {groups}, {dilation})"
        )
    padded = "same" if set(stride) == {1} and rng.random() < 0.15 else padding
    return layer.finish(f"F.conv{rank}d(x, w, {bias}, {stride}, {padded!r}, {dilation}, {groups})")


def attention(rng: random.Random) -> list[str]:
    layer, lengths = _Layer(rng), [1, 2, 4, 31, 77, 130, 257, 511, 512, 513, 700, 1025]
    queries, keys = [rng.choice(lengths[6:])] * 2 if rng.random() < 0.4 else rng.choices(lengths, k=2)
    width, heads, group = rng.choice([1, 8, 24, 40, 64, 65, 128, 264]), rng.randint(1, 2), rng.choice([1, 1, 2, 3])
    batch = rng.choice([[1], [2], [1], [2], [], [2, 1]])
    layer.operand("q", (*batch, heads * group, queries, width), rng.choice([1, 1, 4]))
    layer.operand("k", (*batch, heads, keys, width))
    layer.operand("u", (*batch, heads, keys, rng.choice([width, width, width, 16, 33])))
    square, positions = (queries, keys), f"torch.arange({keys}, device=DEVICE)"
    shape = rng.choice(
        [square, (*batch, 1, 1, keys), (*batch, 1, *square), (*batch, heads * group, *square), (1, keys), (queries, 1)]
    )
    masking = rng.choice(
        [
            "None",
            "is_causal=True",
            "m",
            f"mask({shape}, 1, {rng.choice([0.02, 0.5, 0.9])})",
            f"{layer.normal(shape)}.masked_fill(mask({shape}, 2), -np.inf)",
            f"q.new_zeros({square}).masked_fill({positions} < {keys * 2 // 3}, torch.finfo({layer.dtype}).min)",
            f"({positions} >= {rng.randrange(keys)}).expand({square}).tril({rng.choice([0, keys])})",
        ]
    )
    if masking == "m":
        layer.operand("m", shape)
    scale = rng.choice([None, None, None, 0.1, -0.05])
    return layer.finish(f"F.scaled_dot_product_attention(q, k, u, {masking}, enable_gqa={group > 1}, scale={scale})")


def matmul(rng: random.Random) -> list[str]:
    layer, sizes = _Layer(rng), [1, 2, 3, 4, 5, 31, 32, 33, 63, 64, 65, 129, 300, 771]
    lopsided = [rng.choice(sizes[:9]), rng.choice(sizes[:11]), rng.choice([4100, 20001, 40000])]
    rows, inner, columns = rng.sample(lopsided, 3) if rng.random() < 0.2 else rng.choices(sizes, k=3)
    count, left, right = rng.randint(1, 3), (rows, inner), (inner, columns)
    addend = rng.choice([(columns,), (rows, 1), (rows, columns)])
    scales = f"beta={rng.choice([0, 1, 0.5])}, alpha={rng.choice([1, -2])}"
    product = (*rng.choice([[], [count], [2, 1], [count, 2]]), *left), (*rng.choice([[], [1], [2]]), *right)
    linear = (*rng.choice([[], [count]]), *left), (columns, inner), (columns,)
    expression, *shapes = rng.choice(
        [
            ("x @ w", *product),
            ("x @ w", *product),
            ("F.linear(x, w, b)", *linear),
            ("F.linear(x, w)", *linear[:2]),
            (rng.choice(["x @ w", "w @ x.T"]), left, (inner,)),
            (f"torch.addmm(b, x, w, {scales})", left, right, addend),
            (f"torch.baddbmm(b, x, w, {scales})", (count, *left), (count, *right), addend),
            (
                f"torch.einsum('bik,bkj->{rng.choice(['bij', 'jbi', 'ij', 'bj'])}', x, w)",
                (count, *left),
                (count, *right),
            ),
        ]
    )
    for name, shape in zip("xwb", shapes):
        layer.operand(name, shape, inner**-0.5 if name == "w" else 1.0)
    return layer.finish(expression)


def layers(rng: random.Random) -> list[str]:
    layer, pick = _Layer(rng), rng.choice
    batch, channels, height, width = pick([1, 2, 5]), pick([4, 12, 32]), pick([9, 32, 57, 130]), pick([8, 33, 64, 151])
    layer.operand("x", (batch, channels, height, width))
    window, size, dim = rng.randint(2, 4), (rng.randint(3, 200), rng.randint(3, 200)), rng.randrange(4)
    flag, smooth, reduction = pick([False, True]), pick(["bilinear", "bicubic"]), pick(["mean", "none"])
    pooling = f"{window}, {rng.randint(1, 3)}, {rng.randint(0, window // 2)}"
    by_channel, by_column = (f"{layer.normal(count)}, {layer.normal(count)}" for count in (channels, width))
    grid, labels = (
        layer.normal((batch, 40, 50, 2), 0.6),
        f"whole(({batch}, {height}, {width}), int64, 1, 0, {channels})",
    )
    expressions = [
        f"F.group_norm(x, {pick([1, 2, channels])}, {by_channel})",
        f"F.layer_norm(x, [{width}], {by_column})",
        "F.layer_norm(x, x.shape[1:])",
        f"F.batch_norm(x, None, None, {by_channel}, True)",
        "F.instance_norm(x)",
        f"F.rms_norm(x, [{width}], {layer.normal(width)}, 1e-5)",
        "F.local_response_norm(x, 3)",
        f"x.softmax({dim})",
        "x.flatten(1).log_softmax(1)",
        f"F.max_pool2d(x, {pooling}, {rng.randint(1, 2)}, {flag})",
        f"F.avg_pool2d(x, {pooling}, {flag}, {pick([False, True])})",
        f"F.adaptive_avg_pool2d(x, {size})",
        f"F.adaptive_max_pool2d(x, ({window}, 7))",
        f"F.interpolate(x, {size}, mode={smooth!r}, align_corners={flag})",
        f"F.interpolate(x, {size}, mode={smooth!r}, antialias=True)",
        f"F.interpolate(x, {size}, mode={pick(['nearest', 'nearest-exact', 'area'])!r})",
        f"F.interpolate(x, scale_factor={pick([2, 0.5, 1.7, 0.33, 3.1])}, mode={pick(['nearest', 'bilinear'])!r})",
        f"F.interpolate(x[None], {(window * 3, *size)}, mode='trilinear')",
        f"F.grid_sample(x, {grid}, padding_mode={pick(['zeros', 'border', 'reflection'])!r}, align_corners={flag})",
        f"F.pad(x, (3, 2, 1, 4), {pick(['reflect', 'replicate', 'circular'])!r})",
        "F.pixel_shuffle(x, 2)",
        f"F.unfold(x, {window}, 2, 1, 2)",
        f"x.cumsum({dim})",
        f"x.logcumsumexp({dim})",
        f"F.cross_entropy(x, {labels}, ignore_index=1, label_smoothing={flag / 10}, reduction={reduction!r})",
        f"F.embedding(whole((7, 900), int64, 1, 0, {batch * channels * height}), x.flatten(0, 2), padding_idx=2)",
        f"x.std({dim})",
        "x.var((0, 2, 3))",
        f"x.mean({dim}) * x.norm()",
        f"F.mse_loss(x, {layer.normal('x.shape')})",
        f"F.cosine_similarity(x, {layer.normal('x.shape')}, {dim})",
        "torch.cdist(x[0, 0], x[0, 1])",
        "torch.view_as_real(torch.fft.rfft2(x))",
        f"torch.view_as_real(torch.fft.fft(x, dim={dim}))",
        f"x.sort(dim={dim}, stable=True).values",
        "F.glu(x, 1)",
        f"F.prelu(x, {layer.normal(channels)})",
    ]
    return layer.finish(pick(expressions))
