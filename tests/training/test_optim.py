"""Optimizers take PyTorch's steps and keep PyTorch's state dicts."""

import copy
import io
import pickle

import pytest

import torch
from torch import optim

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, weight_decay=0.1),
    "sgd_nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, maximize=True),
    "sgd_dampened": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.3),
    "adam": lambda p: optim.Adam(p, 0.1, weight_decay=0.1, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, torch.tensor(0.1), betas=(0.8, 0.9)),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01),
    "rmsprop_centered": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.2, initial_accumulator_value=0.5),
    "adafactor": lambda p: optim.Adafactor(p, 0.1, weight_decay=0.1),
    "adadelta": lambda p: optim.Adadelta(p),
    "adamax": lambda p: optim.Adamax(p, 0.1),
    "nadam": lambda p: optim.NAdam(p, 0.1, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": lambda p: optim.RAdam(p, 0.1, betas=(0.9, 0.99)),
    "asgd": lambda p: optim.ASGD(p, 0.1, lambd=0.1, t0=2, weight_decay=0.1),
    "rprop": lambda p: optim.Rprop(p, 0.3, step_sizes=(0.01, 0.5)),
}


def parameters(device="cpu", dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in ((3, 4), (4,))]


def take_steps(optimizer, count):
    for _ in range(count):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = param.detach() * 0.5 + 0.25
        optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_state_dict(name, expect):
    matrix, vector = parameters()
    optimizer = OPTIMIZERS[name]([{"params": matrix}, {"params": [vector], "lr": 0.02}])
    take_steps(optimizer, 7)
    expect([matrix, vector, optimizer.state_dict()], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["sgd_nesterov", "adamw", "rmsprop_centered", "adamax", "nadam", "asgd"])
def test_fused_steps_leave_earlier_results_alone(name, expect):
    param = torch.randn(10_000, requires_grad=True)
    optimizer, earlier = OPTIMIZERS[name]([param]), []
    for _ in range(3):
        earlier.append(param.detach() * 2)
        take_steps(optimizer, 1)
    expect([each[::1000] for each in (param, param.grad, *earlier)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}], ids=["plain", "rms"])
def test_muon(options, expect):
    matrix = torch.randn(4, 3, requires_grad=True)
    take_steps(optim.Muon([matrix], 0.1, ns_steps=2, **options), 2)
    expect(matrix, rtol=0, atol=4e-3)  # two steps of 0.1, each a few bfloat16 roundings from exact


@pytest.mark.parametrize(("lr", "search"), [(0.1, None), (1, "strong_wolfe"), (0.01, "strong_wolfe")])
def test_lbfgs_visits_the_same_points(lr, search, expect):
    point, losses = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True), []
    optimizer = optim.LBFGS([point], lr, max_iter=6, history_size=3, line_search_fn=search)

    def rosenbrock():
        x, y = point.tolist()
        point.grad = point.new_tensor([2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)])
        losses.append((1 - x) ** 2 + 100 * (y - x * x) ** 2)
        return losses[-1]

    expect([[optimizer.step(rosenbrock) for _ in range(4)], losses, point], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("decay", [None, 0.6])
def test_weight_averaging(decay, expect):
    swa, model = optim.swa_utils, torch.nn.BatchNorm1d(4)
    averaged = swa.AveragedModel(model, multi_avg_fn=decay and swa.get_ema_multi_avg_fn(decay), use_buffers=bool(decay))
    optimizer = optim.SGD(model.parameters(), 0.5)
    schedule = swa.SWALR(optimizer, 0.1, anneal_epochs=3, anneal_strategy="linear" if decay else "cos")
    for _ in range(5):
        model(torch.randn(3, 4))
        take_steps(optimizer, 1)
        schedule.step()
        averaged.update_parameters(model)
    expect([copy.deepcopy(averaged.state_dict()), schedule.state_dict()])
    swa.update_bn([(torch.randn(3, 4), None)] * 2, averaged)
    expect(averaged.state_dict())


def test_adamw_on_each_device(device, expect):
    params = parameters(device)
    take_steps(optim.AdamW(params, 0.1), 2)
    expect(params)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_adam_in_other_dtypes(dtype, expect):
    params = parameters(dtype=dtype)
    take_steps(optim.Adam(params, 0.1), 2)
    expect(params)


@pytest.mark.parametrize("name", ["sgd_nesterov", "adam", "adafactor"])
def test_resumes_from_a_saved_state_dict(name):
    params = parameters()
    optimizer = OPTIMIZERS[name](params)
    take_steps(optimizer, 2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twins = copy.deepcopy(params)
    resumed = OPTIMIZERS[name](twins)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    take_steps(optimizer, 2)
    take_steps(resumed, 2)

    assert [p.tolist() for p in twins] == [p.tolist() for p in params]


def test_closure_hooks_and_named_parameters(expect):
    params, events = parameters(), []
    optimizer = pickle.loads(pickle.dumps(optim.SGD(zip("ab", params), 0.1)))
    weight = optimizer.param_groups[0]["params"][0]
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    optimizer.register_step_post_hook(lambda *_: events.append("removed")).remove()

    def closure():
        loss = (weight * weight).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    optimizer.zero_grad(set_to_none=False)
    expect([loss, weight, weight.grad, events, optimizer.state_dict(), repr(optimizer)])


def test_bad_arguments(expect):
    params = parameters()
    expect.raises(lambda: optim.SGD([], 0.1))
    expect.raises(lambda: optim.SGD(params[0], 0.1))
    expect.raises(lambda: optim.SGD([params[0] * 2], 0.1))
    expect.raises(lambda: optim.SGD([{"params": params}, {"params": params[0]}], 0.1))
    expect.raises(lambda: optim.SGD(params, -1))
    expect.raises(lambda: optim.Adam(params, betas=(0.9, 1.0)))
    expect.raises(lambda: optim.Adam(params).load_state_dict(optim.Adam(params[:1]).state_dict()))


def test_grad_scaler_skips_overflows_and_adapts(expect):
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
    for factor in (1.0, 1e38, 2.0, 3.0, 4.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        expect.raises(lambda: scaler.unscale_(optimizer))
        scaler.update()
        expect([weight.tolist(), scaler.state_dict()])


def test_adamw_stays_decoupled_after_loading_adams_state(expect):
    params = parameters()
    optimizer = optim.AdamW(params)
    optimizer.load_state_dict(optim.Adam(params, 0.1, weight_decay=0.5).state_dict())
    optimizer._hooks = []  # a name that subclasses use
    take_steps(optimizer, 2)
    expect(params)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_step_of_half_precision_rounds_only_what_it_stores(dtype, expect):
    param = (torch.randn(32) * 0.05).to(dtype).requires_grad_()
    optimizer = optim.AdamW([param], 0.01, weight_decay=0.1, fused=True)
    for _ in range(10):
        param.grad = (torch.randn(32) * 1e-3).to(dtype)  # in float16 its share of the mean square is 0, and so is eps
        optimizer.step()
    expect([param, optimizer.state[param]], rtol=1e-3, atol=0)


def test_lbfgs_accepts_a_step_whose_gain_float32_cannot_show(expect):
    point, evaluations = torch.tensor([0.01, -0.02], requires_grad=True), []
    optimizer = optim.LBFGS([point], line_search_fn="strong_wolfe")

    def plateau():
        evaluations.append(point.tolist())
        point.grad = 0.5 * point.detach()
        return 1e4 + 0.25 * point.detach().square().sum()

    optimizer.step(plateau)
    expect([evaluations, point])
