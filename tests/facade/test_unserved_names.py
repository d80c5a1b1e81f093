"""PyTorch's names that have no code here: they import, bear what libraries do with them then, and refuse on use."""

import abc
import dataclasses
import importlib
import importlib.util
import inspect
import io
import os
import pickle
import subprocess
import sys
import textwrap
import typing

import pytest

import torch
import torchless


def run(tmp_path, program, **modules):
    for name, source in {"program": program, **modules}.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    command = [sys.executable, str(tmp_path / "program.py")]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TORCHLESS": "1"})


def test_every_recorded_name_imports(tmp_path):
    result = run(
        tmp_path,
        """
        import importlib
        from torch._unserved import inventory, policy

        count = 0
        for name in (heading.lstrip("~") for heading in inventory._paragraphs()):
            if name.startswith("torch") and not policy.withheld_for(name) and "tensorboard" not in name:
                module = importlib.import_module(name)
                for member in inventory.entries(name):
                    if not policy.withheld_for(f"{name}.{member}"):
                        getattr(module, member)
                        count += 1
        print(count)
        """,
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 30_000


def test_importing_torch_reads_no_inventory(tmp_path):
    program = "import sys, torch.nn.functional, torch.optim, torch.utils.data; print(*sys.modules)"
    assert "torch._unserved.inventory" not in run(tmp_path, program).stdout.split()


@pytest.mark.parametrize(
    "line", ["import torch.gone", "from torch.distributed.rpc import gone", "import torch.jit.x.y"]
)
def test_a_name_that_pytorch_lacks_is_absent(line):
    with pytest.raises(ImportError):
        exec(line, {})
    assert not hasattr(torch.distributed.rpc, "gone")
    assert not hasattr(torch.distributed.fsdp.FullyShardedDataParallel, "gone")
    assert importlib.util.find_spec("torch.distributed.gone") is None


def test_another_name_of_something_served_is_that_thing():
    from torch.distributed.fsdp.api import ShardedStateDictConfig
    from torch.functional import einsum
    from torch.optim.optimizer import Optimizer, defaultdict

    assert einsum is torch.einsum
    assert torch._VF.dropout is torch.dropout
    assert ShardedStateDictConfig is torch.distributed.fsdp.ShardedStateDictConfig
    assert torch._C._nn.gelu is torch.nn.functional.gelu
    assert (Optimizer, defaultdict.__module__) == (torch.optim.Optimizer, "collections")


def test_a_submodule_does_not_replace_the_function_of_its_name():
    import torch.ao.quantization.quantize

    assert inspect.isfunction(torch.ao.quantization.quantize)
    assert type(torch.ao.quantization) is type(sys)


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: torch.distributed.rpc.init_rpc("worker"), "send and recv"),
        (lambda: torch.distributed.fsdp.FullyShardedDataParallel(torch.nn.ReLU()), "fully_shard"),
        (lambda: torch.distributed.fsdp.FullyShardedDataParallel.state_dict_type(None), "fully_shard"),
        (lambda: type("Mine", (torch.nn.Module, torch.ao.quantization.MinMaxObserver), {})(), "floating point"),
        (lambda: torch.export.export(torch.nn.ReLU(), ()), "under PyTorch"),
        (lambda: torch.ao.quantization.default_qconfig.weight, "floating point"),
        (lambda: bool(torch.ao.quantization.default_qconfig), "floating point"),
        (lambda: torch.miopen_rnn(), "register_op"),
        (lambda: torch.utils.benchmark.Timer("pass"), "timeit"),
    ],
)
def test_use_is_refused_with_the_alternative(use, advice):
    with pytest.raises(torchless.UnsupportedError, match=f"torch.* is not supported by torchless: .*{advice}"):
        use()


def test_stand_ins_bear_what_libraries_do_while_imported():
    from torch.ao.quantization import QConfigAny, default_qconfig, prepare
    from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper
    from torch.distributed.rpc import RRef
    from torch.nn.modules.module import T

    class Mine(Wrapper, torch.nn.Module, abc.ABC, typing.Generic[T]): ...

    @dataclasses.dataclass
    class Settings:
        wrapper: Wrapper | None = None
        reference: RRef[int] | None = None
        chosen: int | QConfigAny | list[QConfigAny] = default_qconfig

    assert Wrapper is torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel
    assert issubclass(Mine, Wrapper)
    assert not isinstance(torch.nn.ReLU(), Wrapper | Mine)
    assert len(typing.get_type_hints(Settings)) == len({Wrapper: 1, prepare: 2, default_qconfig: 3})
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (Wrapper, prepare, default_qconfig, torch.qint8))
    assert "torchless" in inspect.getdoc(prepare)
    assert inspect.signature(prepare).parameters
    assert "prepare_fx" in dict(inspect.getmembers(torch.ao.quantization.quantize_fx, inspect.isfunction))
    assert issubclass(torch._dynamo.exc.UserError, RuntimeError)
    exec("from torch.distributed.rpc import *; from torch.ao.quantization import *", names := {})
    assert {"RRef", "QuantStub", "prepare"} <= names.keys()
    exec("from torch.distributions.transforms import *", names := {})
    assert "CatTransform" in names
    assert "torch" not in names


def test_decorators_and_registrations(tmp_path):
    library = """
        import torch
        from torch._decomp import register_decomposition
        from torch.ao.quantization import MinMaxObserver, QConfig
        from torch.distributed.algorithms.model_averaging.utils import average_parameters as decorator
        from torch.fx._compatibility import compatibility

        DEFAULT = QConfig(activation=MinMaxObserver.with_args(dtype=torch.qint8), weight=None)
        torch._dynamo.trace_rules.manual_torch_name_rule_map["mine"] = None

        @register_decomposition(torch.ops.aten.add)
        @compatibility(is_backward_compatible=False)
        def kept(): return 3

        @torch.utils.data.functional_datapipe("mine")
        class Pipe(torch.utils.data.IterDataPipe): ...

        @decorator
        def bare(): ...

        try:
            decorator(lambda: None)
        except ImportError:
            print("refused")

        def own(function): return torch.distributed.rpc.api._require_initialized(function)

        @own
        def passed_on(): ...

        @decorator(1, group=None)
        def called(): ...
    """
    program = """
        import library, torchless

        print(library.kept())
        for use in (library.bare, library.called, library.passed_on, lambda: library.DEFAULT.weight):
            try:
                use()
            except torchless.UnsupportedError:
                print("refused")
    """
    result = run(tmp_path, program, library=library)
    assert result.stdout.split() == ["refused", "3", *["refused"] * 4], result.stderr


def test_a_private_name_is_there_only_for_code_that_cannot_do_without():
    assert not hasattr(torch._C, "_jit_pass_inline")
    assert getattr(torch._C, "_jit_pass_inline", None) is None
    assert importlib.util.find_spec("torch._lazy") is None
    try:
        from torch._C import _jit_pass_inline
    except ImportError as error:
        message = str(error)
    assert "PyTorch has torch._C._jit_pass_inline and torchless does not" in message
    with torch.no_grad():
        from torch._C import _jit_pass_inline
    assert _jit_pass_inline is torch._C._jit_pass_inline


def test_code_that_can_do_without_gets_the_error_that_it_expects(tmp_path):
    program = """
        import torch
        try:
            import library
        except ImportError as error:
            print(type(error).__name__)
        try:
            torch.cuda.temperature()
        except AttributeError as error:
            print(type(error).__name__)
    """
    result = run(tmp_path, program, library="import torch.distributed.rpc; torch.distributed.rpc.get_worker_info()")
    assert result.stdout.split() == ["UnsupportedImportError", "UnsupportedAttributeError"], result.stderr


def test_names_of_other_releases():
    from torch.compiler import nonstrict_trace  # since 2.14
    from torch.onnx import dynamo_export  # gone from 2.13

    assert callable(nonstrict_trace)
    assert callable(dynamo_export)
    assert not hasattr(torch.onnx, "dynamo_export")


def test_what_stays_absent_says_that_pytorch_has_it(tmp_path):
    with pytest.raises(ModuleNotFoundError, match=r"PyTorch has torch\.testing\._internal\.common_utils and"):
        import torch.testing._internal.common_utils  # noqa: F401
    errors = run(tmp_path, "import torch; torch.nn.Parameter().int_repr()").stderr
    assert "PyTorch has torch.Tensor.int_repr and torchless does not" in errors


def test_a_withheld_name_says_who_asks():
    with pytest.raises(ImportError, match=r"PyTorch has .* and torchless does not.*torchao"):
        from torch.cpu import get_capabilities  # noqa: F401
    with pytest.raises(AttributeError, match=r"PyTorch has .* and torchless does not.*torchao"):
        torch.cpu.get_capabilities()


@pytest.mark.parametrize("hook", ["", "sys.excepthook = lambda kind, error, trace: print('own', file=sys.stderr)"])
def test_a_swallowed_error_follows_the_traceback(tmp_path, hook):
    program = f"""
        import sys
        try:
            import library
        except ImportError:
            library = None
        {hook}
        library.work()
    """
    errors = run(tmp_path, program, library="from torch.cpu import get_capabilities").stderr
    before, _, after = errors.partition("torchless: this may be the cause")
    assert ("own" if hook else "'NoneType' object has no attribute 'work'") in before
    assert "library.py:1: cannot import name 'get_capabilities'" in after


def test_nothing_is_said_of_a_probe_that_did_no_harm(tmp_path):
    library = "import torch; hasattr(torch.cpu, 'get_capabilities')"
    assert "torchless" not in run(tmp_path, "import library; 1 / 0", library=library).stderr


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_file_cannot_name_a_stand_in(weights_only):
    torch.save(torch.distributed.rpc.RRef, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError, match="RRef, which torchless lacks"):
        torch.load(file, weights_only=weights_only)
