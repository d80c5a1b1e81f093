"""A new CPU kernel runs unoptimised at first. Only a clock can tell."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from environments import run_python
from systems import needs_fork

from torchless.engine.backends.cpu import kernel_queue
from torchless.engine.codegen import llvm, llvm_threads

pytestmark = pytest.mark.skipif(not (llvm.IS_X86 and llvm.has_fma()), reason="other CPUs have one tier")
PROGRAM = Path(__file__).parents[1] / "programs/tiers.py"


def run(name, cache):
    return run_python(PROGRAM, name, TORCHLESS="1", TORCHLESS_TIERED="1", TORCHLESS_CACHE=str(cache))


@pytest.mark.parametrize("name", ["same_values", "hot_kernel", "launches_help", pytest.param("fork", marks=needs_fork)])
def test_tiers(name, tmp_path):
    result = run(name, tmp_path)
    assert result.returncode == 0, result.stderr


def test_threads_compile_at_once_and_alike(monkeypatch):
    """A release of llvmlite may change the calls that go around its lock, which would make threads take turns."""
    from llvmlite.binding import ModulePassManager, TargetMachine

    def compiled(_):
        return llvm.CpuRenderer.compiler.compile(kernel_queue.SOURCE)

    with monkeypatch.context() as patched:
        patched.setattr(llvm_threads, "_unlocked", lambda *arguments: None)
        in_turn = compiled(0)
    monkeypatch.setattr(TargetMachine, "emit_object", None)
    monkeypatch.setattr(ModulePassManager, "run", None)
    with ThreadPoolExecutor(4) as threads:
        assert {*threads.map(compiled, range(8))} == {in_turn}


def test_the_exit_waits_for_the_cache_except_after_ctrl_c(tmp_path):
    counts = [int(run(name, tmp_path).stdout) for name in ("interrupted", "small", "small")]
    assert counts[1:] == [1, 0]
