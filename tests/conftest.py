"""The fixtures that every test may use.

`device` is "cpu", and also "cuda" when TORCHLESS_DEVICE names a back end. `pytest --device cuda` runs only the tests
that use this fixture, and only on "cuda".

`expect` compares with what the same test gave under real PyTorch on the CPU:

    def test_softmax(device, expect):
        x = torch.arange(6.0, device=device).reshape(2, 3)
        expect(x.softmax(1))                       # values at assert_close's tolerances, and all else exactly
        expect({"sum": x.sum().item()}, rtol=1e-4) # numbers, strings, dtypes and nested containers too
        expect.raises(lambda: x.softmax(2))        # the exception's type

Of a tensor it compares dtype, shape, strides and `requires_grad`, and the tensor must be on the test's `device`. Pass
`device="cpu"` for one that is meant to stay there, and `strides=False` where docs/differences.md says that they differ.

Calls are matched by their order within a test. Make random inputs on the CPU and then move them; the seed is 0 at the
start of every test that uses `expect`.

To record, run `make record`, or `python -m pytest --record tests/test_x.py` with a Python that has real PyTorch. Only
the tests that use `expect` run then, and they write tests/recordings/test_x.json.
"""

import os
import re
import sys

import pytest
import variants
from expectations import Checker, Recorder, Recordings

import torchless

RECORDINGS = Recordings()
os.environ.setdefault("TORCHLESS_TIERED", "0")  # or most tests would end before their kernels are optimised
os.environ.setdefault("TORCHLESS_FUSE_FROM", "8192")  # CUDA's own is higher than any test's tensors


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write what real PyTorch gives to tests/recordings")
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only the tests that take a device, on this one")
    parser.addoption("--variants", action="store_true", help="run each op as a variant, from its first call on")


def pytest_configure(config):
    if config.option.device == "cuda" and "cuda" not in available_devices(config):
        raise pytest.UsageError("--device cuda needs TORCHLESS_DEVICE to name a back end, such as CL")
    if not config.option.record:
        torchless.activate()
    elif torchless.is_active():
        raise pytest.UsageError("--record needs real PyTorch, but torchless is on")
    if config.option.variants:
        variants.force(setattr)


def available_devices(config):
    named = os.environ.get("TORCHLESS_DEVICE", "").lower() not in ("", "auto", "none")
    return ["cpu", "cuda"] if named and not config.option.record else ["cpu"]


@pytest.fixture
def traced(monkeypatch):
    """Each op gets a variant at its first call. `traced(name)` says whether a later call of it has run as one."""
    if not torchless.is_active():  # PyTorch only records
        return lambda name: True
    variants.keep_caches()
    variants.force(monkeypatch.setattr)
    return variants.watch(monkeypatch.setattr)


def pytest_runtest_setup(item):
    if item.config.option.variants:
        variants.keep_caches()


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and not any(mark.args[0] == "device" for mark in marks):
        chosen = metafunc.config.option.device
        devices = [chosen] if chosen else available_devices(metafunc.config)
        metafunc.parametrize("device", devices, ids=[f"on_{device}" for device in devices])


def pytest_ignore_collect(collection_path, config):
    # The other modules may import tinygrad, which the recording Python need not have.
    if config.option.record and collection_path.match("test_*.py"):
        return not re.search(r"\bexpect[.(]", collection_path.read_text()) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    needed = {fixture for fixture, on in (("expect", config.option.record), ("device", config.option.device)) if on}
    config.hook.pytest_deselected(items=[item for item in items if not needed.issubset(item.fixturenames)])
    items[:] = [item for item in items if needed.issubset(item.fixturenames)]
    if config.option.record and not any("::" in argument for argument in config.args):
        RECORDINGS.keep_only(items)


@pytest.fixture
def expect(request):
    import torch

    torch.manual_seed(0)
    return (Recorder if request.config.option.record else Checker)(RECORDINGS, request.node)


@pytest.fixture
def two_threads():
    """With one thread, no kernel is left to run behind Python."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["tcp"] if sys.platform == "win32" else ["mpi", "tcp"])
def transport(request, monkeypatch):
    """For the ranks that the test starts."""
    monkeypatch.setenv("TORCHLESS_TRANSPORT", request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if "expect" in item.fixturenames:
        item.funcargs["expect"].finish()
    return result


def pytest_terminal_summary(terminalreporter):
    """Lists the kernels that this machine could not run."""
    skipped = terminalreporter.stats.get("skipped", ())
    for reason in sorted({report.longrepr[2] for report in skipped if "test_candidates.py" in report.nodeid}):
        terminalreporter.line(reason)


def pytest_sessionfinish(session):
    if session.config.option.record:
        RECORDINGS.save()
