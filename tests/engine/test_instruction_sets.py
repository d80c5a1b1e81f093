"""The CPU's kernels are shaped by the width of its vectors, so the narrower ones are tested on a wide CPU too."""

from pathlib import Path

import pytest
from environments import run_python

import torch
from torchless.engine.codegen.llvm import IS_X86

LEVELS = ["DEFAULT", "AVX2", "AVX512"]
OPS = Path(__file__).parents[1] / "ops"


@pytest.mark.parametrize("level", LEVELS[:2])
def test_products_with_narrower_vectors(level):
    if LEVELS.index(level) >= LEVELS.index(torch.backends.cpu.get_cpu_capability()):
        pytest.skip("the other tests run at this level")
    variables = {"ATEN_CPU_CAPABILITY": level.lower(), "TORCHLESS": "1"}
    asked = run_python("-c", "import torch; print(torch.backends.cpu.get_cpu_capability())", **variables)
    assert asked.stdout.strip() == level
    chosen = "not on_cuda and (winograd or panels or tiles or many_rows or planes or crossed or small_systems)"
    result = run_python("-m", "pytest", "-q", OPS, "-k", chosen, **variables)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(not IS_X86, reason="the kernels are for x86")
def test_the_installed_llvm_compiles_the_widest_kernels(tmp_path):
    """numba decides which llvmlite an application gets, and intrinsics differ between LLVM's releases."""
    result = run_python(OPS.parent / "programs/dry_cpus.py", TORCHLESS="1", TORCHLESS_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    for intrinsic in ("vpdpbusd", "avx512bf16.dpbf16ps", "tdpbf16ps", "masked.load", "masked.gather"):
        assert intrinsic in result.stdout


def test_an_llvmlite_that_is_too_old_is_named(tmp_path):
    program = "import llvmlite, torch; llvmlite.__version__ = '0.44.0'; torch.ones(2).exp()"
    result = run_python("-c", program, TORCHLESS="1", TORCHLESS_CACHE=str(tmp_path))
    assert "needs llvmlite 0.45 or later, and 0.44.0 is installed" in result.stderr
