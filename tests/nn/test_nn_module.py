"""nn.Module's protocol: registration, hooks, state dicts, copies and casts; containers and lazy modules."""

import copy
import pickle
from collections import OrderedDict

import pytest

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.blocks = nn.ModuleList([nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.ReLU()])
        self.tied = self.blocks[0]
        self.offset = nn.Buffer(torch.zeros(3))
        self.register_buffer("scratch", torch.arange(3.0), persistent=False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * self.gain + self.scratch


def test_members_are_listed_in_order_and_tied_ones_once(expect):
    net = Net()
    for remove_duplicate in (True, False):
        for members in (net.named_parameters, net.named_buffers, net.named_modules):
            expect([name for name, _ in members(remove_duplicate=remove_duplicate)])
    expect([repr(net), dict(net.state_dict()), list(net.state_dict()._metadata)])


def test_bad_registrations_raise(expect):
    net = Net()
    for name, value in (("gain", torch.ones(3)), ("tied", 3), ("offset", "text")):
        expect.raises(lambda name=name, value=value: setattr(net, name, value))
    for name in ("a.b", "", "forward"):
        expect.raises(lambda name=name: net.register_buffer(name, torch.ones(1)))
    expect.raises(lambda: net.get_parameter("blocks.0.missing"))
    expect.raises(lambda: net.to(torch.int64))
    expect.raises(lambda: nn.Module()())


def test_reassigning_a_buffer_keeps_it_out_of_the_state_dict():
    net = Net()
    net.scratch = torch.ones(3)
    assert "scratch" in dict(net.named_buffers())
    assert "scratch" not in net.state_dict()


def test_parameters_keep_no_field_in_their_dict():
    assert vars(nn.Parameter(torch.ones(2))) == {}


def test_forward_hooks_replace_values_until_removed(expect):
    layer, x, order = nn.Linear(2, 2), torch.ones(1, 2), []
    handles = [
        layer.register_forward_pre_hook(lambda _, args, kwargs: ((), {"input": args[0] * 2}), with_kwargs=True),
        layer.register_forward_hook(lambda _, args, output: output + 1),
        layer.register_forward_hook(lambda _, args, output: output * 3, prepend=True),
        nn.modules.module.register_module_forward_hook(lambda module, *_: order.append(type(module).__name__)),
    ]
    try:
        expect(layer(x))
    finally:
        for handle in handles:
            handle.remove()
    expect([layer(x), order])


def test_always_called_hook_runs_when_forward_raises():
    layer, outputs = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda _, args, output: outputs.append(output), always_call=True)
    with pytest.raises(RuntimeError):
        layer(torch.ones(3))
    assert outputs == [None]


def test_backward_hooks_see_and_replace_gradients(expect):
    layer, x, seen = nn.Linear(2, 3), torch.ones(1, 2, requires_grad=True), []
    layer.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)) or (inputs[0] + 1,))
    layer(x).sum().backward()
    expect([seen, x.grad, layer.weight.grad])


def test_loading_reports_keys_and_refuses_wrong_shapes(expect):
    net = Net()
    report = net.load_state_dict({"gain": torch.zeros(3), "blocks.0.extra": torch.zeros(1)}, strict=False)
    expect([report.missing_keys, report.unexpected_keys, net.gain, repr(net.load_state_dict(net.state_dict()))])
    expect.raises(lambda: net.load_state_dict({}))
    expect.raises(lambda: net.load_state_dict({"gain": torch.zeros(4)}, strict=False))


def test_meta_module_takes_assigned_weights():
    with torch.device("meta"):
        empty = nn.Linear(2, 2)
    with pytest.raises(NotImplementedError, match="to_empty"):
        empty.to("cpu")
    source = nn.Linear(2, 2)
    empty.load_state_dict(source.state_dict(), assign=True)
    assert isinstance(empty.weight, nn.Parameter)
    assert empty.weight.data_ptr() == source.weight.data_ptr()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))], ids=["copy", "pickle"]
)
def test_duplicates_are_independent_and_stay_tied(duplicate):
    net = Net()
    twin = duplicate(net)
    net.gain.data.mul_(2)
    assert twin.gain.tolist() == [1, 1, 1]
    assert twin.tied.weight is twin.blocks[0].weight
    assert isinstance(twin.gain, nn.Parameter)


def test_casts_and_moves_keep_parameters_and_their_gradients(device, expect):
    net = Net()
    gain = net.gain
    net(torch.randn(2, 3)).sum().backward()
    net.to(device, torch.float16)
    assert net.gain is gain
    assert gain.grad.device.type == device
    expect([gain.grad.dtype, *(tensor.dtype for tensor in net.state_dict().values())])


def test_containers_edit_like_lists_and_dicts(expect):
    chain = nn.Sequential(OrderedDict(a=nn.ReLU(), b=nn.Tanh(), c=nn.SiLU()))
    expect(repr(chain[1:]))
    del chain[0]
    chain.insert(1, nn.GELU()).append(nn.ELU())
    expect([repr(chain * 2), repr(chain.pop(-1))])
    expect.raises(lambda: chain[7])
    expect(repr(nn.ModuleDict([("z", nn.ReLU()), ("y", nn.Tanh())])))
    expect(repr(nn.ParameterList([torch.ones(2, 3), 3])))
    table = nn.ParameterDict({"b": torch.ones(2), "a": torch.ones(1)})
    expect([repr(table), table.popitem(), list(table)])


LAZY = {
    "linear": lambda: nn.LazyLinear(2),
    "conv": lambda: nn.LazyConv1d(2, 3),
    "batch_norm": lambda: nn.LazyBatchNorm1d(),
    "instance_norm": lambda: nn.LazyInstanceNorm1d(),
}


@pytest.mark.parametrize("name", LAZY)
def test_lazy_module_learns_its_shape(name, expect):
    layer, loaded = LAZY[name](), LAZY[name]()
    expect.raises(lambda: layer.weight + 1)
    expect([layer(torch.randn(2, 3, 4)), repr(layer)])
    loaded.load_state_dict(layer.state_dict())
    expect(loaded.weight)


def test_subclass_may_use_any_private_name_that_pytorch_leaves_free():
    class Router(nn.Conv1d):
        _dispatch = _registry = _member = _rank = None

    assert Router(1, 1, 1).float()(torch.ones(1, 2)).shape == (1, 2)


def test_skipping_modules_own_setattr_registers_nothing(expect):
    owner = nn.Sequential()
    super(nn.Module, owner).__setattr__("helper", nn.ReLU())
    expect([len(list(owner.children())), repr(owner.helper), [base.__name__ for base in nn.Module.__bases__]])


def test_the_older_backward_hook_warns_where_it_may_see_other_inputs():
    layer = nn.PReLU()
    layer.register_backward_hook(lambda module, grad_input, grad_output: None)
    with pytest.warns(FutureWarning, match="register_full_backward_hook"):
        layer(torch.ones(1, 2))
