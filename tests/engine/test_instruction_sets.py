"""The CPU's kernels are shaped by the width of its vectors, so the narrower ones are tested on a wide CPU too."""

from pathlib import Path

import pytest
from environments import run_python

import torch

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
