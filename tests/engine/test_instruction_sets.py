"""The CPU's kernels are shaped by the width of its vectors, so the narrower ones are tested on a wide CPU too."""

from pathlib import Path

import pytest
from environments import run_python

import torch
from torchless.engine.codegen.llvm import IS_X86, has_fma

LEVELS = ["DEFAULT", "AVX2", "AVX512"]
OPS = Path(__file__).parents[1] / "ops"


@pytest.mark.parametrize("level", LEVELS[:2])
def test_products_with_narrower_vectors(level):
    if LEVELS.index(level) >= LEVELS.index(torch.backends.cpu.get_cpu_capability()):
        pytest.skip("the other tests run at this level")
    variables = {"ATEN_CPU_CAPABILITY": level.lower(), "TORCHLESS": "1"}
    asked = run_python("-c", "import torch; print(torch.backends.cpu.get_cpu_capability())", **variables)
    assert asked.stdout.strip() == level
    words = "winograd panels tiles many_rows planes regions crossed small_systems forced"
    chosen = f"not on_cuda and ({words.replace(' ', ' or ')})"
    result = run_python(
        "-m", "pytest", "-q", OPS, Path(__file__).with_name("test_candidates.py"), "-k", chosen, **variables
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(not (IS_X86 and has_fma()), reason="the emulation is for x86")
@pytest.mark.parametrize("unit", ["dot", "amx"])
def test_bfloat16_products_on_an_emulated_cpu(unit):
    named = "(AMX or bf16) and not dot" if unit == "amx" else "bf16 and dot"
    chosen = f"not on_cuda and (packed_tiles_in_bfloat16 or not_widened or (forced and {named}))"
    files = OPS / "test_products.py", Path(__file__).with_name("test_candidates.py")
    result = run_python(OPS.parent / "programs/emulated_cpu.py", unit, "-q", *files, "-k", chosen, TORCHLESS="1")
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


@pytest.mark.skipif(not IS_X86, reason="the kernels are for x86")
def test_the_installed_llvm_compiles_the_widest_kernels(tmp_path):
    """numba decides which llvmlite an application gets, and intrinsics differ between LLVM's releases."""
    result = run_python(OPS.parent / "programs/dry_cpus.py", TORCHLESS="1", TORCHLESS_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    for intrinsic in (
        "vpdpbusd",
        "avx512bf16.dpbf16ps",
        "tdpbf16ps",
        "masked.load",
        "masked.gather",
        "ahead",
        "halves",
        "avx512.permvar",
    ):
        assert intrinsic in result.stdout


def test_an_llvmlite_that_is_too_old_is_named(tmp_path):
    program = "import llvmlite, torch; llvmlite.__version__ = '0.44.0'; torch.ones(2).exp()"
    result = run_python("-c", program, TORCHLESS="1", TORCHLESS_CACHE=str(tmp_path))
    assert "needs llvmlite 0.45 or later, and 0.44.0 is installed" in result.stderr


def test_an_x64_python_on_an_arm_computer_compiles_for_itself(tmp_path):
    other = "ARM64" if IS_X86 else "AMD64"
    program = f"import platform; platform.machine = lambda: {other!r}; import torch; print(torch.ones(3).sum().item())"
    assert run_python("-c", program, TORCHLESS="1", TORCHLESS_CACHE=str(tmp_path)).stdout == "3.0\n"


def test_apples_cpus_multiply_bytes_although_llvm_lists_no_features():
    program = """
import sys, llvmlite.binding
from torchless.engine.codegen import llvm
sys.platform, llvm.IS_X86 = "darwin", False
llvmlite.binding.get_host_cpu_name, llvmlite.binding.get_host_cpu_features = lambda: "apple-m1", dict
llvm.cpu_features.cache_clear()
print(llvm.multiplies_bytes(), llvm.multiplies_bfloat16(), llvm.vector_lanes())
"""
    assert run_python("-c", program).stdout == "True False 4\n"
