"""bitsandbytes, torchao, optimum-quanto and GGUF, as they come from pip."""

import io

import numpy as np
import pytest

import torch

GGUF_TYPES = "BF16 Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 Q6_K Q5_K Q4_K Q3_K Q2_K IQ4_NL IQ4_XS".split()


def layer():
    return torch.nn.Sequential(torch.nn.Linear(256, 288))


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_weights_agree_with_the_gguf_package(name, device):
    gguf, utils = pytest.importorskip("gguf"), pytest.importorskip("diffusers.quantizers.gguf.utils")
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    if device != "cpu" and name not in ("Q8_0", "Q4_K", "IQ4_NL"):
        pytest.skip("every type runs on the CPU, which compiles faster")
    values, size = gguf.GGML_QUANT_SIZES[kind]
    packed = random.integers(256, size=(144, 512 // values * size), dtype=np.uint8)
    packed[:, 1::2] &= 0x9F if name != "BF16" else 0xBF  # so that no scale is huge
    linear = utils.GGUFLinear(512, 144, bias=False, compute_dtype=torch.float32, device="meta")
    linear.weight = utils.GGUFParameter(torch.tensor(packed, device=device), quant_type=kind)
    for rows in (1, 6):
        x = random.normal(size=(rows, 512)).astype(np.float32)
        wanted = x @ gguf.dequantize(packed, kind).T
        got = linear(torch.tensor(x, device=device)).cpu().numpy()
        assert np.linalg.norm(got - wanted) < 2**-10 * np.linalg.norm(wanted)  # diffusers unpacks in float16


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_bitsandbytes_in_four_bits(kind, nested, device, expect):
    bnb = pytest.importorskip("bitsandbytes")
    linear = bnb.nn.Linear4bit(256, 288, quant_type=kind, compress_statistics=nested).to(device)
    expect(linear.weight.data[:64])
    for rows in (1, 5):
        x = torch.randn(rows, 256).to(device).requires_grad_()
        (y := linear(x)).square().sum().backward()
        expect([y[:, ::9], x.grad[:, ::9]], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_layer_in_four_bits_is_replayed(device):
    from torchless.capture import reports

    linear = pytest.importorskip("bitsandbytes").nn.Linear4bit(256, 288, quant_type="nf4").to(device)
    compiled, before = torch.compile(linear), reports.replays.total()
    for _ in range(6):
        torch.testing.assert_close(compiled(x := torch.randn(1, 256).to(device)), linear(x))
    assert reports.replays.total() > before, list(reports.declined)[-1:]


def test_bitsandbytes_refuses_packed_data_of_the_wrong_size():
    bnb = pytest.importorskip("bitsandbytes")
    packed, state = bnb.functional.quantize_4bit(torch.ones(8, 64), quant_type="nf4")
    with pytest.raises(RuntimeError, match=r"shape \[8, 64\] needs 256 bytes, but got 100"):
        bnb.functional.dequantize_4bit(packed[:100], state)


@torch.no_grad()
def test_bitsandbytes_in_eight_bits_with_outliers(device, expect):
    bnb = pytest.importorskip("bitsandbytes")
    linear = bnb.nn.Linear8bitLt(256, 288, has_fp16_weights=False, threshold=6.0).to(device).eval()
    x = torch.randn(3, 256).half()
    x[1, 7] = 40
    expect(linear(x.to(device))[:, ::9], rtol=2e-3, atol=2e-3)


def test_an_optimizer_with_states_of_eight_bits(device, expect):
    bnb = pytest.importorskip("bitsandbytes")
    weight = torch.randn(64, 80).to(device).requires_grad_()
    optimizer = bnb.optim.AdamW8bit([weight], 0.01)
    for _ in range(3):
        weight.grad = torch.randn(64, 80).to(device)
        optimizer.step()
    expect([weight[::8, ::8].contiguous(), str(optimizer.state[weight]["state1"].dtype)], rtol=0, atol=1e-3)


@pytest.mark.parametrize("config", ["Int8WeightOnly", "Float8WeightOnly", "IntxWeightOnly"])
@torch.no_grad()
def test_torchao_through_a_checkpoint_and_a_replay(config, device, expect):
    quantization = pytest.importorskip("torchao.quantization")
    settings = {"weight_dtype": torch.int4} if config == "IntxWeightOnly" else {}
    quantization.quantize_(model := layer(), getattr(quantization, f"{config}Config")(**settings))
    (loaded := layer()).load_state_dict(saved_and_loaded(model.state_dict()), assign=True)
    compiled = torch.compile(loaded.to(device), disable="torchless" not in torch.__version__)
    for _ in range(5):
        expect(compiled(torch.randn(2, 256).to(device))[:, ::18])


@pytest.mark.parametrize("kind", ["qint8", "qint4", "qfloat8"])
@torch.no_grad()
def test_quanto(kind, device, expect):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model := layer(), weights=getattr(quanto, kind))
    quanto.freeze(model)
    expect(model.to(device)(torch.randn(2, 256).to(device))[:, ::9])
