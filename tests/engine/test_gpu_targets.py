"""What can be checked of real GPUs without one. Nothing here runs on a GPU: the drivers are mocks."""

import json
import os
from pathlib import Path

import mock_cuda
import pytest
from environments import PACKAGE, run_python
from systems import IS_WINDOWS

TESTS = Path(__file__).parents[1]
needs_mock = pytest.mark.skipif(not mock_cuda.is_available(), reason="needs torchless[cuda], g++ and Linux on x86")
needs_unix = pytest.mark.skipif(IS_WINDOWS, reason="Metal's native launcher does not call by Windows' convention")
TARGETS = [pytest.param("CUDA", marks=needs_mock), "AMD", pytest.param("METAL", marks=needs_unix)]


def run(*arguments, **variables):
    variables = {
        "TORCHLESS": "1",
        "TORCHLESS_DEVICE": "CUDA",
        "PYTHONPATH": f"{TESTS}{os.pathsep}{PACKAGE.parent}",
    } | variables
    result = run_python(*arguments, cwd=TESTS.parent, **variables)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def on_mock_cuda(*chosen, **variables):
    arguments = "-m", "mock_cuda", "pytest", "--device", "cuda", "-p", "no:cacheprovider", *chosen
    assert " passed" in run(*arguments, **variables).stdout


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_of_stable_diffusion_and_llama_is_built(target):
    pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    report = json.loads(
        run(TESTS / "programs/dry_gpus.py", target, TORCHLESS_DEVICE="none", TORCHLESS_FUSE_FROM="").stdout
    )
    assert report["tensor_cores"] == {"product": True, "convolution": True, "attention": True}
    assert report["kernels"] > 30 and report["step_read_backs"] == 0
    assert report["step_launches"] <= (3 if target == "CUDA" else 6) * report["unet_layers"]
    assert report["kernels_for_new_lengths"] <= (0 if target == "CUDA" else 12)
    if target == "METAL":
        assert len(report["parameters"]) == report["kernels"] and max(report["parameters"]) <= 31


@needs_mock
def test_cuda_kernels_and_graphs_give_the_right_results_on_the_mock_driver():
    chosen = "tests/engine/test_gpu_kernels.py", "tests/capture/test_compile.py", "tests/capture/test_cuda_graphs.py"
    on_mock_cuda(*chosen, "-k", "tiled or queued or same_tensors")


@needs_mock
@pytest.mark.parametrize("early", ["nothing", "copies", "kernels"])
def test_streams_give_the_same_results_in_any_order_that_the_driver_may_choose(early):
    on_mock_cuda("tests/engine/test_streams.py", MOCK_CUDA_EARLY=early, MOCK_CUDA_DEVICES="2")


@needs_mock
def test_cuda_memory_is_shared_and_recovered():
    on_mock_cuda("tests/programs/on_mock_cuda.py", MOCK_CUDA_DEVICES="2")


@needs_mock
def test_cublas_is_called_as_its_manual_requires():
    on_mock_cuda("tests/programs/with_mock_cublas.py", MOCK_CUDA_CUBLAS="1")


@needs_mock
def test_a_video_decoder_reserves_little_more_than_it_uses():
    pytest.importorskip("diffusers")
    report = json.loads(run(TESTS / "programs/video_decoder_memory.py", TORCHLESS_FUSE_FROM="").stdout)
    assert report["reserved"] <= 1.3 * report["allocated"] and report["allocations"][-1] == 0


@needs_unix
def test_metal_through_the_classes_of_tinygrad():
    run("-m", "pytest", "-p", "no:cacheprovider", "tests/programs/on_mock_metal.py", TORCHLESS_DEVICE="METAL")


REPLAYING = """
import mock_cuda; mock_cuda.install()
import torch
from torchless.engine.runtime.totals import totals
@torch.compile(mode="reduce-overhead")
def count(x):
    for _ in range(10):
        x = x + 1
    return x
print([count(torch.tensor([start], device="cuda")).item() for start in range(3)], totals.graph_launches)
print(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1] >> 30)
print(next(line for line in open("/proc/self/maps") if "libnvrtc.so" in line))
"""


@needs_mock
def test_a_driver_and_the_extra_are_enough_even_if_the_driver_is_older():
    pytest.importorskip("nvidia")
    lines = run("-c", REPLAYING, TORCHLESS_DEVICE="auto", MOCK_CUDA_VERSION="12020").stdout.splitlines()
    assert lines[:2] == ["[10, 11, 12] 2", "Mock of an H100 (9, 0) 80"] and "site-packages/nvidia" in lines[2]


@needs_mock
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("NO_GRAPHS", "A CUDA graph failed its trial"),
        ("STALE_GRAPHS", "one by one: it gave wrong values"),
        ("NO_NATIVE_LAUNCHES", "launcher failed its trial"),
    ],
)
def test_a_way_of_launching_that_fails_its_trial_is_not_used(fault, warning):
    planted = f"from torchless.engine.backends import discovery; gpu = discovery.gpus()[0]; gpu.identity += '{fault}'"
    if fault == "NO_NATIVE_LAUNCHES":
        planted += "; gpu._submit = lambda *launches: 0"
    result = run("-c", REPLAYING.replace("import torch\n", f"import torch\n{planted}\n"), **{f"MOCK_CUDA_{fault}": "1"})
    assert result.stdout.startswith("[10, 11, 12] 0") and result.stderr.count(warning) == 1


@needs_mock
def test_tensor_core_kernels_that_fail_their_trial_are_not_used():
    program = """
import mock_cuda; mock_cuda.install()
import torch
from torchless.engine.backends import discovery
from torchless.engine.backends.nvidia import nvidia_builder
discovery.gpus()[0].identity += " with a planted fault"
nvidia_builder._FUNCTIONS["mma_bf16_bf16"] = nvidia_builder._FUNCTIONS["mma_bf16_bf16"].replace("{%8,%9}", "{%9,%8}")
x = torch.arange(24.0).view(3, 8).bfloat16()
print((x.cuda() @ x.cuda().T).cpu().equal(x @ x.T))
"""
    result = run("-c", program)
    assert result.stdout == "True\n" and "is not used: it gave wrong values" in result.stderr


@needs_mock
def test_a_gpu_is_opened_when_it_is_first_used():
    program = """
import mock_cuda; mock_cuda.install()
import torch
from torchless.engine.backends import discovery
torch.manual_seed(0), torch.cuda.empty_cache()
print(torch.cuda.is_available() * torch.cuda.device_count(), len(discovery.in_use()))
print((torch.tensor([1], device="cuda:0").to("cuda:5") + 1).item(), len(discovery.in_use()))
"""
    assert run("-c", program, MOCK_CUDA_DEVICES="8").stdout == "8 0\n2 2\n"


@needs_mock
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="another back end would serve the real GPU")
def test_a_driver_without_a_compiler_is_reported():
    program = """
import mock_cuda; mock_cuda.install()
import sys, torch
from torchless.engine.backends.nvidia import nvrtc_compiler
sys.modules["nvidia"] = None
nvrtc_compiler.nvrtc.dll._loaded_.discard("nvrtc")
print(torch.cuda.is_available())
"""
    result = run("-c", program, TORCHLESS_DEVICE="auto")
    assert result.stdout == "False\n" and "pip install 'torchless[cuda]'" in result.stderr


@needs_mock
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="another back end would serve the real GPU")
def test_auto_passes_over_a_card_that_nvrtc_does_not_know(tmp_path):
    program = "import mock_cuda; mock_cuda.install(); import torch; print(torch.cuda.is_available())"
    result = run("-c", program, TORCHLESS_DEVICE="auto", MOCK_CUDA_CAPABILITY="30", TORCHLESS_CACHE=str(tmp_path))
    assert result.stdout == "False\n" and "nvidia-cuda-nvrtc-cu12" in result.stderr


def test_the_command_for_a_real_gpu():
    arguments = "-m", "torchless", "gpu", "--small", "--json", "elementwise"
    report = json.loads(run(*arguments, TORCHLESS_DEVICE="CPU").stdout)
    assert 0 < report["cases"]["elementwise"]["error"] < 1e-2 and report["cases"]["elementwise"]["compiled_ms"] > 0
    assert report["cases"]["elementwise"]["gigabytes_per_second"] > 0 and "tinygrad" in report["system"]["versions"]
    refused = run_python(*arguments, TORCHLESS_DEVICE="none")
    assert refused.returncode == 2 and "there is no GPU" in refused.stderr


@needs_mock
def test_the_peak_rates_of_a_card_are_its_makers():
    """NVIDIA gives the H100 SXM 989 and 67 TFLOP/s, at 1.83 and 1.98 GHz."""
    program = """
import mock_cuda; mock_cuda.install()
from torchless.engine.backends import discovery
gpu, report = discovery.gpus()[0], discovery.gpus()[0].report()
for itemsize, khz in (2, 1_830_000), (4, 1_980_000):
    gpu.report = lambda: report._replace(clock_rate=khz, multi_processor_count=132)
    print(round(gpu.peak_flops(itemsize) / 1e12))
"""
    assert run("-c", program).stdout.split() == ["989", "67"]


def test_amd_compiles_large_private_arrays_and_float64_logarithms():
    program = """
import mock_amd, torch, torch.nn.functional as F
from torchless.core.routes import tuning
from torchless.engine.backends import discovery
device = mock_amd.device()
discovery.gpus, tuning._is_sound, tuning.BUDGET_SECONDS = lambda: [device], lambda problem, candidate: True, 0
F.conv2d(torch.ones(2, 320, 64, 64).cuda(), torch.ones(320, 320, 3, 3).cuda(), padding=1).cpu()
torch.randn(100, dtype=torch.float64, device="cuda").cpu()
F.scaled_dot_product_attention(*[torch.ones(1, 4, 512, 64, dtype=torch.float64).cuda()] * 3).cpu()
print(*device._programs)
"""
    sources = run("-c", program, TORCHLESS_DEVICE="none").stdout
    assert "implicit_gemm" in sources and "flash_attention" in sources
