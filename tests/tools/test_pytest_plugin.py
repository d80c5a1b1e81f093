"""`pytest --torchless`, on a small suite in a child process that starts with torchless off."""

import pytest
from environments import run_python

from torchless.porting.pytest_plugin import missing_name

SUITE = """
import pytest, torch

@pytest.mark.parametrize("n", range(3))
def test_function(n):
    torch.no_such_op(n)

def test_method():
    torch.ones(1).no_such_method()

def test_wrong():
    assert torch.ones(1).item() == 2

def test_fine():
    assert "torchless" in torch.__version__
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch")
    (tmp_path / "test_suite.py").write_text(SUITE)

    def run(*arguments):
        result = run_python("-m", "pytest", "-q", "--tb=no", *arguments, cwd=tmp_path, TORCHLESS="0")
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run


@pytest.mark.parametrize("workers", ["0", "1"])
def test_failures_are_grouped_by_the_missing_name(run, tmp_path, workers):
    (tmp_path / "test_import.py").write_text("import torch.no_such_package")
    status, output = run("--torchless", "-n", workers, "--continue-on-collection-errors")
    assert status == 1
    for line in ("3 torch.no_such_op", "1 Tensor.no_such_method", "1 torch.no_such_package", "1 failed for other"):
        assert line in output
    assert "5 failed, 1 passed" in output


def test_known_failures_must_fail(run, tmp_path):
    known = "# all of them\n" + "".join(
        f"test_suite.py::test_{name} # why\n" for name in ("function", "method", "wrong")
    )
    (tmp_path / "known.txt").write_text(known)
    status, output = run("--torchless", "--torchless-known-failures=known.txt")
    assert (status, "1 passed, 5 xfailed" in output) == (0, True)

    (tmp_path / "known.txt").write_text(known + "test_suite.py::test_fine")
    status, output = run("--torchless", "--torchless-known-failures=known.txt")
    assert (status, "1 failed, 5 xfailed" in output) == (1, True)


def test_without_the_flag_nothing_changes(run, tmp_path):
    (tmp_path / "conftest.py").write_text("")
    (tmp_path / "test_suite.py").write_text("import torchless\ndef test_off(): assert not torchless.is_active()")
    status, output = run()
    assert (status, "torchless" in output) == (0, False)


@pytest.mark.parametrize(
    ("failure", "name"),
    [
        ("E   ImportError: cannot import name 'Foo' from 'torch.nn' (/x/nn/__init__.py)", "torch.nn.Foo"),
        ("torchless.errors.UnsupportedError: torch.jit.trace is not supported: run it eagerly", "torch.jit.trace"),
        ("AttributeError: module 'torchmetrics' has no attribute 'x'", None),
    ],
)
def test_missing_name(failure, name):
    assert missing_name(failure) == name
