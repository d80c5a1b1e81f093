"""Schedules give PyTorch's rates, momenta and state dicts, and resume from those."""

import copy

import pytest

import torch
from torch.optim import lr_scheduler as schedules

SCHEDULES = {
    "lambda": lambda o: schedules.LambdaLR(o, [lambda e: 0.9**e, lambda e: 1 / (e + 1)]),
    "multiplicative": lambda o: schedules.MultiplicativeLR(o, lambda e: 0.9),
    "step": lambda o: schedules.StepLR(o, 3),
    "multi_step": lambda o: schedules.MultiStepLR(o, [2, 5, 5]),
    "constant": lambda o: schedules.ConstantLR(o),
    "linear": lambda o: schedules.LinearLR(o, 0.2, 0.8),
    "exponential": lambda o: schedules.ExponentialLR(o, 0.9),
    "polynomial": lambda o: schedules.PolynomialLR(o, 6, 2.0),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 4, 0.01),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, [0.1, 0.2], 2, 3, mode="triangular2"),
    "cyclic_exp": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "one_cycle": lambda o: schedules.OneCycleLR(o, 0.5, 12),
    "three_phase": lambda o: schedules.OneCycleLR(o, 0.5, None, 3, 4, anneal_strategy="linear", three_phase=True),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1), schedules.CosineAnnealingLR(o, 5), schedules.StepLR(o, 2)], [3, 7]
    ),
    "chained": lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.ExponentialLR(o, 0.9)]),
}
EXACT = {"rtol": 1e-12, "atol": 1e-15}


def new_optimizer():
    groups = [{"params": torch.ones(1, requires_grad=True), "lr": rate} for rate in (0.1, 0.3)]
    return torch.optim.Adam(groups)


def follow(schedule, steps):
    trace = []
    for _ in range(steps):
        schedule.optimizer.step()
        schedule.step()
        trace.append([*schedule.get_last_lr(), schedule.optimizer.param_groups[0]["betas"][0]])
    return trace


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_and_state(name, expect):
    schedule = SCHEDULES[name](new_optimizer())
    expect([schedule.get_last_lr(), follow(schedule, 11), schedule.state_dict()], **EXACT)


@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes(name):
    first, second = (SCHEDULES[name](new_optimizer()) for _ in range(2))
    follow(first, 4)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert follow(second, 6) == follow(first, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["step", "multi_step", "constant", "linear", "polynomial", "cosine", "restarts"])
def test_jumps_to_an_epoch(name, expect):
    schedule = SCHEDULES[name](new_optimizer())
    for epoch in (5, 2, 9):
        schedule.step(epoch)
        expect(schedule.get_last_lr(), **EXACT)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau(mode, expect):
    schedule = schedules.ReduceLROnPlateau(new_optimizer(), mode, 0.5, patience=1, cooldown=1, min_lr=0.03)
    for metric in (3, 2, 2, 2, 2, 1, 4, 4, 4, 4, 4, 4):
        schedule.step(metric)
        expect(schedule.get_last_lr(), **EXACT)
    expect(schedule.state_dict())
