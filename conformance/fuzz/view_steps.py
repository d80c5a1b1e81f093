"""The lines that programs of views are made of, with gaps that `view_programs.Gaps` fills.

`x` is a live tensor and `y`, `z` broadcast to it. `d` and `e` are its dimensions, `n` is the size of `d`, and `k` is at
most `n`.
"""

VIEWS = """
{x}.transpose({d}, {e})
{x}.permute({order})
{x}[{subscript}]
{x}[{subscript}]
{x}.reshape(-1)
{x}.view(-1)
{x}.unflatten({d}, ({factor}, -1))
{x}.unflatten({d}, (-1, {factor}))
{x}.flatten(min({d}, {e}), max({d}, {e}))
{x}.unsqueeze({d})
{x}.reshape([{x}.shape[dim] for dim in {order}])
{x}.unsqueeze({d}).expand(*{x}.shape[:{d}], {few}, *{x}.shape[{d}:])
{x}.diagonal({offset}, {d}, {e})
{x}.unfold({d}, {few}, {few})
{x}.chunk(3, {d})[{flag}]
{x}.reshape(-1)[{few} * 11:][:{x}.numel() // 14 * 7].view(-1, 7)
{x}.contiguous()
{x}.detach()
{x}.squeeze()
{x}.contiguous(memory_format=torch.channels_last)
{x}.movedim({d}, {e})
{x}.contiguous().as_strided(({x}.numel() // 40, 9), ({few} * 7, {few}))
"""

MAPS = """
{x} + {y}
{x} - {y}
{x} * {y}
{y} + {x}
{x} * {number}
{number} - {x}
{x} / 2
-{x}
{x}.abs()
{x}.relu()
torch.maximum({x}, {y})
torch.where({y} > 0, {x}, {z})
{x} > {y}
{x} == {y}
{x}.clamp(-3, 2)
{x}.clone()
{x} % 3
{x} // 2
{x}.to({float_dtype})
{x}.to({signed_dtype})
{x} & {y}
{x} ^ {y}
~{x}
{x} ** 2
{x}.masked_fill({y} < 0, {number})
torch.addcmul({x}, {y}, {z})
{x}.floor()
{x}.round()
{x}.sign()
F.leaky_relu({x}, 0.5)
torch.full_like({x}, {number})
torch.zeros_like({x})
{x} + torch.arange({x}.shape[-1], device=DEVICE) % 5
{x} + {x}.transpose({d}, {e})
torch.arange({x}.numel(), device=DEVICE).view({x}.shape) % 7 + {x}
{x}.flip({dims})
{x}.roll({offset} * 3, {d})
{x}.triu({offset})
torch.cat([{x}, {y}.expand_as({x})], {d})
torch.stack([{x}, {x} * 2], {d})
F.pad({x}, ({offset}, {offset}), value=1)
{x}.repeat_interleave(2, {d})
{x}.repeat([1 + (dim == {d}) for dim in range({x}.ndim)])
{x}.diff(dim={d})
"""

WRITES = """
{x}.add_({y})
{x}.mul_({y})
{x}.sub_({y}, alpha=2)
{x}.copy_({y})
{x}.mul_({number})
{x}.add_({x})
{x}.neg_()
{x}.relu_()
{x}.clamp_(-2, 3)
{x}[{subscript}] = {number}
{x}[{subscript}] += 1
{x}[{subscript}] = ({x} + {y})[{subscript}]
{x}.masked_fill_({y} > 0, {number})
{x}[{x} > 1] = {number}
{x}.zero_()
{x}.fill_({number})
{x}.addcmul_({y}, {y}, value=2)
torch.add({x}, {y}, out={x})
torch.mul({y}, {x} - 1, out={x})
{x}.copy_({x}.flip({d}))
{x}.copy_(({x} + 1).transpose({d}, {e}))
{x}.add_({x}.roll(1, {d}))
{x}[{before}1:] = {x}[{before}:-1] * 2
{x}[{before}1:] += {x}[{before}:-1].clone()
{x}.sub_({x}.amax({d}, True))
{x}.index_add_({d}, whole({k}, int64, {seed}, 0, {n}), whole({narrowed}, {x}.dtype, {seed}))
{x}.index_copy_({d}, distinct({n}, {k}, {seed}), {x}.narrow({d}, 0, {k}) * 2)
{x}.index_fill_({d}, distinct({n}, {k}, {seed}), {number})
{x}.scatter_add_({d}, whole({shape}, int64, {seed}, 0, {n}), {x} * True)
{x}[{before}distinct({n}, {k}, {seed})] = {x}.narrow({d}, 0, {k}) + 1
{x}.index_put_((whole(20, int64, {seed}, 0, len({x})),), whole((), {x}.dtype, {seed}), accumulate=True)
{x}.tril_({offset})
{x}.masked_scatter_({x} > 0, {x} - 1)
torch._foreach_add_([{x}], [{y}.expand_as({x})])
{x}.lerp_({y}.to({x}.dtype), 0.5)
{x}.sign_()
"""

WRITES_WITHOUT_GRADIENTS = """
{x}.detach().add_(1)
{x}.transpose_({d}, {e})
{x}.data = {x}.data * 2
"""

REDUCTIONS = """
{wide}.sum({dims}, {flag})
{wide}.sum({d}, True)
{x}.amax({dims}, {flag})
{x}.min({d}, {flag}).values
{x}.argmax({d}, {flag})
{x}.argmin() % 1999
({x} > 2).any({d}, {flag})
({x} > -4).all({d})
{wide}.cumsum({d})
{x}.cummax({d}).values
{x}.cummin({d}).indices % 1999
{x}.count_nonzero({dims})
{x}.detach().median({d}).values
{x}.sort(dim={d}, stable=True, descending={flag}).values
{x}.argsort(dim={d}, stable=True, descending={flag}) % 1999
{x}.detach().topk({k}, {d}, {flag}).values
{x}.detach().unique()
{wide} @ whole(({x}.shape[-1], {few} ** 3), {wide}.dtype, {seed}, -1, 2)
"""

LOOKUPS = """
{x}.index_select({d}, whole({k}, int64, {seed}, 0, {n}))
{x}[{before}whole({k}, int64, {seed}, -{n}, {n})]
{x}[{x} > 0]
{x}.gather({d}, whole({narrowed}, int64, {seed}, 0, {n}))
{x}.nonzero() % 1999
{x}[{before}whole({n}, boolean, {seed})]
{x}.take(whole(9000, int64, {seed}, 0, {x}.numel()))
{x}.scatter_reduce({d}, whole({shape}, int64, {seed}, 0, {n}), {x} - 1, ("amax", "amin")[{flag}])
{x}[whole((40, 1), int64, {seed}, 0, len({x})), ..., whole(30, int64, {seed}, 0, {x}.shape[-1])]
{x}.gather({d}, ({x}.detach().long() + 9) % {n})
torch.bucketize({x}.detach().contiguous(), torch.arange(-3, 4, device=DEVICE))
"""

INEXACT = """
{x}.softmax({d})
{x}.log_softmax({d})
{x}.mean({dims})
{x}.var({dims})
{x}.logsumexp({d})
F.gelu({x})
F.layer_norm({x}, {x}.shape[{d}:])
{x}.tanh() * {y}
{x}.norm(dim={d})
F.normalize({x}, dim={d})
F.group_norm({x}, 1)
{x}.sum({dims})
"""

OBSERVATIONS = """
{x}.sum().item()
{x}.data_ptr()
{x}.detach().cpu().numpy()
held = [{x}.detach() + step for step in range(34)]
"""

REBINDINGS = """
del {x}
del {x}
for _ in range({few} * 10): {x} = 1 - {x}
"""
