"""`conj()` and its relatives are views, and every op reads and writes the values that they show."""

import copy
import io
import pickle

import numpy as np
import pytest

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode


def matrix(device="cpu"):
    return torch.tensor([[1 + 2j, 3 - 1j], [0.5 + 1j, 2 + 4j]], device=device)


def bits(*tensors):
    return [(tensor.is_conj(), tensor.is_neg()) for tensor in tensors]


VIEWS = {
    "conj": lambda x: x.conj(),
    "mH": lambda x: x.mH,
    "H": lambda x: x.H,
    "adjoint": lambda x: x.adjoint(),
    "twice": lambda x: x.conj().t().conj(),
    "row": lambda x: x.mH.unbind()[1],
    "diagonal": lambda x: x.conj().view(4).as_strided((2,), (3,)),
    "real": lambda x: x.conj().real,
    "imag": lambda x: x.conj().imag,
    "detached": lambda x: x.conj().imag.detach()[:, :1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_view_shares_memory_with_its_base(name, device, expect):
    base = matrix(device)
    view = VIEWS[name](base)
    earlier = view * 2
    base.mul_(1 + 1j)
    expect([bits(view), view.clone(), view.cpu().tolist(), earlier, repr(view.cpu())])
    view.add_(3j if view.is_complex() else 3)
    expect([base, base._version])


def test_deferred_work_on_a_view_is_done_before_its_base_is_written(device, expect):
    base = torch.complex(*torch.randn(2, 1 << 14)).to(device)
    doubled, negated = (base * 2).conj() + 1j, base.conj().imag * 2
    base.conj().mul_(base)
    expect([doubled[:3], negated[:3], base[:3]])


WRITES = {
    "fill": lambda c: c.fill_(1j),
    "fill_imag": lambda c: c.imag.fill_(1),
    "set_imag": lambda c: setattr(c, "imag", c.real * 2),
    "copy_base": lambda c: c.copy_(c.conj()),
    "copy_bytes": lambda c: c.imag.copy_(torch.tensor([1, 200], dtype=torch.uint8)),
    "into_base": lambda c: c.conj().copy_(c),
    "add_adjoint": lambda c: c.conj().add_(c.t()),
    "index_put": lambda c: c.__setitem__(([0], [1]), 5j),
    "mask": lambda c: c.imag.__setitem__(c.real > 1, 5),
    "index_add": lambda c: c.index_add_(0, torch.tensor([0, 0], device=c.device), c.clone().conj()),
    "out": lambda c: torch.mm(c.clone(), c.clone(), out=c),
    "conj_physical": lambda c: c.conj_physical_(),
    "resize": lambda c: c.resize_(3).add_(1j),
    "set": lambda c: c.set_(c.untyped_storage(), 1, (2,)).add_(1j),
    "transpose": lambda c: c.t_()[0].add_(1j),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_reaches_the_base(name, device, expect):
    base = matrix(device)
    WRITES[name](view := base.conj())
    expect([base, bits(view)])


def test_random_fill_reaches_the_base(expect):
    base = matrix()
    base.conj().normal_()
    expect(base.clone())
    base.mH.imag.uniform_()
    expect(base)


def lstm(n):
    return torch.nn.LSTM(4, 4)(n[0, 0], (n[0, 1, :1], n[0, 1, 1:2]))[0]


READS = {
    "cat": lambda c: torch.cat([c, c.conj()]),
    "stack": lambda c: torch.stack([c, c]),
    "sum": lambda c: c.sum(-1),
    "cumsum": lambda c: c.cumsum(-1),
    "matmul": lambda c: c @ c.mH,
    "linear": lambda c: F.linear(c, c[0, 0], c[0, 0, 0]),
    "convolution": lambda c: F.conv2d(c, c[:, :, :2, :2]),
    "index": lambda c: c[..., [1, 0]],
    "pad": lambda c: F.pad(c, (1, 1)),
    "fft": lambda c: torch.fft.fft(c).contiguous(),
    "solve": lambda c: torch.linalg.solve(c[0, 0], c[0, 1]).contiguous(),
    "cast": lambda c: c.to(torch.complex128),
    "item": lambda c: [c[0, 0, 0, 0].item(), c.imag[0, 0, 0, 0].item()],
    "sort": lambda c: c.imag.sort().values.contiguous(),
    "argmax": lambda c: c.imag.argmax(-1),
    "softmax": lambda c: c.imag.softmax(-1),
    "layer_norm": lambda c: F.layer_norm(c.imag, (4,), c.imag[0, 0, 0]),
    "pooling": lambda c: F.max_pool2d(c.imag, 2).contiguous(),
    "resizing": lambda c: F.interpolate(c.imag, scale_factor=2, mode="bilinear").contiguous(),
    "attention": lambda c: F.scaled_dot_product_attention(c.real, c.imag, c.imag).contiguous(),
    "real_linear": lambda c: F.linear(c.real, c.imag[0, 0]),
    "recurrent": lambda c: lstm(c.imag),
}


@pytest.mark.parametrize("name", READS)
def test_op_reads_the_values_that_a_view_shows(name, expect):
    expect(READS[name](torch.randn(1, 2, 4, 4, dtype=torch.complex64).conj()), rtol=1e-4, atol=1e-4)


def test_resolving_and_copying(device, expect):
    x = matrix(device)
    c, n = x.conj(), x.conj().imag
    assert x.resolve_conj() is x and c.resolve_neg() is c and n.resolve_conj() is n and c.contiguous() is c
    copies = [c.resolve_conj(), n.resolve_neg(), x.conj_physical(), c.conj_physical(), torch.ones_like(c)]
    copies += [copy.deepcopy(c), torch.view_as_real_copy(c), c.cpu().to(device, copy=True)]
    x.zero_()
    expect([copies, bits(*copies), bits(c.to("meta"), x.to("meta").conj())])
    expect(matrix().conj().to(device).resolve_conj())


def test_memory_of_a_view_is_not_handed_out(expect):
    c = matrix().conj()
    for refused in (c.numpy, c.imag.numpy, c.__dlpack__, lambda: np.asarray(c), lambda: torch.view_as_real(c)):
        expect.raises(refused)
    expect.raises(lambda: c.view(torch.float32))
    expect.raises(lambda: c.imag.view(torch.int32))
    expect.raises(lambda: c.conj().copy_(c.t()))
    expect([c.numpy(force=True).tolist(), c.imag.numpy(force=True).tolist()])


def test_files_keep_the_bits_and_the_sharing(expect):
    x = matrix()
    expect([x.conj().__reduce_ex__(2)[1][-1], x.conj().imag.__reduce_ex__(2)[1][-1]])
    torch.save([x, x.mH], file := io.BytesIO())
    base, adjoint = torch.load(io.BytesIO(file.getvalue()))
    base.mul_(2j)
    negative = pickle.loads(pickle.dumps(x.conj().imag))
    expect([adjoint.tolist(), negative.tolist(), bits(adjoint, negative)])


def written_through(w):
    (y := w * 1).conj()[0].mul_(2j)
    y.mH.imag[1].mul_(3)
    return y


def base_written_later(w):
    adjoint, negative = (y := w * 1).mH, y.conj().imag
    y.mul_(w)
    return adjoint * negative


def written_into_constant(w):
    y = matrix(w.device).conj().detach()
    y[0].copy_(w[1] * 1j)
    return y * 1


DIFFERENTIATED = {
    "product": lambda w: (w * w).mH @ w * w.conj().imag,
    "written_through": written_through,
    "base_written_later": base_written_later,
    "written_into_constant": written_into_constant,
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradient(name, device, expect):
    w = matrix(device).requires_grad_()
    DIFFERENTIATED[name](w).backward(matrix(device).conj())
    expect(w.grad.resolve_conj())
    expect.raises(lambda: w.conj().mul_(2))


@pytest.mark.parametrize("name", ["product", "written_through", "base_written_later"])
def test_tangent(name, expect):
    expect(torch.func.jvp(DIFFERENTIATED[name], (matrix(),), (matrix().mH,))[1].resolve_conj().contiguous())


def test_vmap(expect):
    x = matrix()
    expect(torch.vmap(lambda row: row.conj() @ row + row.sum())(x.conj()))
    torch.vmap(lambda row: row.conj().mul_(1j))(x)
    expect(x)


def test_modes_see_views_and_then_resolved_operands(expect):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((str(func), bits(args[0])))
            return func(*args, **(kwargs or {}))

    seen, x = [], matrix()
    with Log():
        results = x.mH + 1, x.conj().imag.sum()
    expect([seen, results])


def test_custom_operator_gets_resolved_operands():
    @torch.library.custom_op("conjugate_views::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, term: torch.Tensor) -> None:
        total.numpy()[...] += term.numpy() * 1j

    total = matrix()
    accumulate(total.conj(), matrix().mH)
    torch.testing.assert_close(total, (matrix().conj() + matrix().mH * 1j).conj())
