"""Half-private names that the packages around diffusers use."""

from typing import Optional

import pytest

import torch
import torch.nn.functional as F
from torch.ao.quantization import QuantStub


def test_assertions_sizes_and_loops(device, expect):
    x = torch.arange(3, device=device)
    expect([torch._shape_as_tensor(x[None]), torch._assert_async(x[1], "fine")], device="cpu")
    expect.raises(lambda: torch._assert_async(x[0], "zero"))
    expect(F._canonical_mask(x > 1, "mask", None, "", torch.half))


def test_torchscripts_isinstance_looks_inside_containers(expect):
    kinds = [list[int], Optional[torch.Tensor], dict[str, float], tuple[int, str], (str, int)]  # noqa: UP045
    values = [[1], [1, "a"], None, {"a": 1.0}, (1, "a"), 3]
    expect([[torch.jit.isinstance(value, kind) for kind in kinds] for value in values])


def test_a_model_that_is_ready_for_quantisation_runs_in_floating_point(expect):
    x, arithmetic = QuantStub()(torch.randn(3)), torch.nn.quantized.FloatFunctional()
    expect([arithmetic.add_relu(x, x), arithmetic.cat([x, arithmetic.mul_scalar(x, 2)])])


def test_xpu_answers_as_a_pytorch_without_it(expect):
    expect([torch.xpu.memory_stats(), torch.xpu.memory_allocated(), torch.xpu.is_bf16_supported()])
    for name in "current_device current_stream get_device_name get_device_properties synchronize Stream".split():
        expect.raises(getattr(torch.xpu, name))


def test_a_function_can_tell_that_it_is_transformed(expect):
    private, seen = torch._C._functorch, []

    def look(x):
        kinds = [level.key().name for level in private.get_interpreter_stack() or ()]
        inner = private.get_unwrapped(x).shape if private.is_batchedtensor(x) else None
        seen.append([torch._C._are_functorch_transforms_active(), kinds, private.is_functorch_wrapped_tensor(x), inner])
        return x

    look(x := torch.ones(2, 3))
    torch.vmap(look)(x)
    torch.func.jvp(look, (x,), (x,))
    expect(seen)


def test_optimizers_group_their_tensors(expect):
    params = [torch.ones(1), torch.ones(2).double(), torch.ones(3)]
    for with_indices in (False, True):
        groups = torch.optim.Optimizer._group_tensors_by_device_and_dtype(
            [params, [], [None, *params[1:]]], with_indices
        )
        expect(dict(groups))


def test_enumerations_of_the_compiled_core_convert_to_their_numbers(expect):
    enumerations = [
        torch.nn.attention.SDPBackend,
        F.ScalingType,
        F.SwizzleType,
        torch.profiler.ProfilerActivity,
        torch._C._functorch.TransformType,
        torch.Tag,
    ]
    for enumeration in enumerations:
        members = sorted(enumeration.__members__.items())
        expect([f"{name} {int(each)} {each.value} {range(30)[each]} {isinstance(each, int)}" for name, each in members])
    expect(int(torch.distributed.ReduceOp.MAX))


def test_amp_is_ruled_out_only_without_a_gpu():
    assert torch.cuda.amp.common.amp_definitely_not_available() is not torch.cuda.is_available()


def test_quantised_dtypes_are_dtypes(expect):
    kinds = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
    expect([[str(kind), isinstance(kind, torch.dtype), kind.itemsize, kind.is_floating_point] for kind in kinds])
    expect([[torch.iinfo(kind).min, torch.iinfo(kind).max] for kind in kinds[:3]])


def test_normal_takes_scalar_tensors_beside_a_size(expect):
    expect(torch.normal(torch.tensor(1.0), torch.tensor(2.0), (3,), device="cpu"))
    expect.raises(lambda: torch.normal(torch.ones(3), 1.0, (3,)))


def test_sizes_may_be_passed_by_keyword(expect):
    """Keras passes them so."""
    expect([make(size=(2, 1)) for make in (torch.rand, torch.randn, torch.zeros, torch.ones, torch.ones(1).new_ones)])
    x = torch.arange(2.0)[None]
    expect([x.expand(size=(2, 2)), x.view(size=(2,)), x.reshape(shape=(2,)), x.repeat(repeats=(2, 1))])
    expect([x.permute(dims=(1, 0)), x.tile(dims=(2,)), x.flip(dims=(1,)), x.clone().resize_(size=(1,))])


def test_a_checkpoint_of_ones_own_may_check_its_inputs():
    from torch.utils.checkpoint import check_backward_validity

    with pytest.warns(UserWarning, match="requires_grad"):
        check_backward_validity([1, torch.ones(1)])


def test_hooks_for_sharded_tensors_leave_a_plain_module_alone(expect):
    from torch.distributed._shard.sharded_tensor import pre_load_state_dict_hook, state_dict_hook

    model = torch.nn.Linear(1, 1)
    model._register_state_dict_hook(state_dict_hook)
    model._register_load_state_dict_pre_hook(pre_load_state_dict_hook, True)
    expect([str(model.load_state_dict(model.state_dict())), dict(model.state_dict())])


def test_a_backward_pass_tells_whether_a_checkpoint_can_run_in_it(expect):
    x, answers = torch.ones((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: answers.append(torch.autograd._is_checkpoint_valid()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    expect([answers, torch.clear_autocast_cache()])


def test_the_parts_that_torchdata_builds_its_loader_of(expect):
    batches, parts = iter(torch.utils.data.DataLoader([1])), torch.utils.data._utils
    expect([batches._world_size, batches._rank, batches._shared_seed, parts.python_exit_status, parts.HAS_NUMPY])
    expect([parts.worker.ManagerWatchdog().is_alive(), parts.worker._ResumeIteration(3).seed])


def test_functorch_is_the_older_name_of_torch_func(expect):
    from functorch import FunctionalModule, grad, vmap

    expect([vmap(grad(torch.sin))(torch.arange(2.0)), isinstance(torch.nn.ReLU(), FunctionalModule)])


def test_a_plain_tensor_may_be_swapped_for_a_parameter(expect):
    from torch.nn.modules.module import _global_parameter_registration_hooks
    from torch.nn.utils._named_member_accessor import swap_tensor

    layer = torch.nn.Linear(1, 1)
    expect([swap_tensor(layer, "bias", torch.ones(1)), layer.bias, len(_global_parameter_registration_hooks)])
    expect.raises(lambda: swap_tensor(layer, "absent", torch.ones(1)))
