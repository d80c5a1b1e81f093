"""Recording and replaying go on only where they pay. The clock is the test's own, so that noise decides nothing."""

import random

import pytest
from replays import SETTLED, reasons, replay_count, reports, settled

import torch
from torchless.capture import budget, replay, sites


class Clock:
    """Charges each kind of call its price."""

    def __init__(self, monkeypatch, python, replayed, attempt=20.0):
        self.now = 0.0
        monkeypatch.setattr(budget, "perf_counter", lambda: self.now / 1000)
        monkeypatch.setattr(budget.totals, "build_seconds", 0.0)
        self._charge(monkeypatch, replay.Replay, "run", replayed)
        self._charge(monkeypatch, sites.compiled, "with_module_caller", python)
        self._charge(monkeypatch, replay.Attempt, "run", attempt)

    def _charge(self, monkeypatch, owner, name, price):
        def charging(*args, original=getattr(owner, name)):
            self.now += price
            try:
                return original(*args)
            finally:
                budget.totals.build_seconds = 0.0

        monkeypatch.setattr(owner, name, charging)


def wave(x):
    return x.sin() * x


@pytest.mark.parametrize(("price", "share"), [(0.3, (0.95, 1)), (3.0, (0, 0.05))])
def test_a_replay_is_kept_only_if_it_is_quicker(monkeypatch, price, share):
    Clock(monkeypatch, python=1.0, replayed=price)
    compiled, before = torch.compile(wave), replay_count()
    for _ in range(2000):
        compiled(torch.ones(2))
    assert share[0] < (replay_count() - before) / 2000 < share[1]
    assert any("less time" in each for each in reasons()) == (price > 1)


def test_shapes_that_seldom_come_again_cost_little(monkeypatch):
    clock, compiled, sizes = Clock(monkeypatch, python=1.0, replayed=0.3), torch.compile(wave), random.Random(0)
    calls = 3000
    for _ in range(calls):
        compiled(torch.ones(sizes.randrange(2, 400)))
    assert clock.now < 1.1 * calls


def test_a_shape_that_keeps_coming_is_recorded_after_others_that_did_not(monkeypatch):
    Clock(monkeypatch, python=1.0, replayed=0.1)
    compiled = torch.compile(wave)
    for size in range(3, 13):
        for _ in range(3):
            compiled(torch.ones(size))
    before = replay_count()
    for _ in range(100):
        compiled(torch.ones(2))
    assert replay_count() - before > 70


def test_modules_replay_inside_a_call_whose_numbers_change_and_are_left_alone_if_its_shapes_do():
    inner, sizes = torch.nn.Sequential(*[torch.nn.Tanh()] * 12), random.Random(0)
    compiled, before = torch.compile(lambda x, step: inner(x).clamp(max=step)), reports().recordings["Sequential"]
    for step in range(100):
        compiled(torch.ones(sizes.randrange(2, 20)), step)
    assert reports().recordings["Sequential"] == before
    compiled = torch.compile(lambda x, step: inner(x).clamp(max=step))
    for step in range(20):
        compiled(torch.ones(2), step)
    assert reports().recordings["Sequential"] == before + 1


def test_savings_pay_for_more_recordings(monkeypatch):
    Clock(monkeypatch, python=1.0, replayed=0.1)
    compiled, before = torch.compile(wave), replay_count()
    for size in range(2, 22):
        for _ in range(40):
            compiled(torch.ones(size))
    assert replay_count() - before > 0.85 * 20 * 40


def test_a_large_container_beside_a_setting_is_not_walked():
    state = {"scale": 2.0, "log": [{"step": step} for step in range(500_000)]}
    compiled = torch.compile(lambda x: x * state["scale"])
    for _ in range(SETTLED):
        assert compiled(torch.ones(1)).item() == 2
    assert "['log']" in reasons()[0] and "more Python values" in reasons()[0]


def test_the_clock_decides_nothing_under_deterministic_algorithms(monkeypatch):
    Clock(monkeypatch, python=1.0, replayed=50.0)
    torch.use_deterministic_algorithms(True)
    try:
        compiled = settled(wave, torch.ones(2))
        for _ in range(200):
            compiled(torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not reports().declined
