"""The card decides among candidates. Faults are planted in real tiled products."""

import time

import pytest

import torch
from torchless.core.routes import tile_plans, tiling, tuning
from torchless.engine.backends import discovery
from torchless.engine.runtime.candidates import Candidates, Tiles
from torchless.engine.runtime.totals import totals

WRONG, SLOW, BROKEN, SOUND = (Tiles(32, 32, 16, (2, 2), stages) for stages in (3, 4, 5, 2))


@pytest.fixture
def multiply(device, monkeypatch, tmp_path):
    """Offers the candidates for a product of a new shape, and says which one gave the second call's result."""
    if device == "cpu" or (gpu := discovery.gpus()[0]).is_host:
        pytest.skip("needs TORCHLESS_DEVICE to name a GPU's back end")
    product, ran = tile_plans.product, []

    def planted(tiles, *arguments):
        if tiles is BROKEN:
            raise RuntimeError("the compiler refuses it")
        route = product(SOUND, *arguments)

        def run(*operands):
            ran.append(tiles)
            time.sleep(0.05 * (tiles is SLOW))
            return route(*operands) + 1 if tiles is WRONG else route(*operands)

        return run

    monkeypatch.setenv("TORCHLESS_CACHE", str(tmp_path))
    monkeypatch.setattr(tile_plans, "product", planted)
    monkeypatch.setattr(tiling, "LARGE", 0)
    monkeypatch.setattr(tuning, "WORTH_A_RACE", 0)
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", totals.tuning_seconds + 60)
    monkeypatch.setattr(tuning, "dropped", set())

    def multiply(rows, *candidates):
        monkeypatch.setattr(gpu, "candidates", lambda dtype: Candidates(candidates))
        left, right = torch.randint(3, (rows, 40)).float(), torch.randint(3, (40, 48)).float()
        for _ in range(2):
            assert (left.cuda() @ right.cuda()).cpu().equal(left @ right)
        return ran[-1]

    return multiply


def test_a_wrong_a_broken_and_a_slow_candidate_all_lose(multiply, device):
    with pytest.warns(UserWarning, match="failed its trial") as warned:
        assert multiply(33, WRONG, SLOW, BROKEN, SOUND) is SOUND
    assert [str(each.message).rpartition(": ")[2] for each in warned] == [
        "it gave wrong values",
        "the compiler refuses it",
    ]


def test_a_winner_serves_its_class_of_shapes(multiply, device):
    assert multiply(35, SLOW, SOUND) is SOUND
    races = totals.races
    assert multiply(37, SLOW, SOUND) is SOUND and totals.races == races


def test_deterministic_algorithms_take_the_preferred_candidate_whatever_its_time(multiply, device):
    torch.use_deterministic_algorithms(True)
    try:
        assert multiply(39, SLOW, SOUND) is SLOW
    finally:
        torch.use_deterministic_algorithms(False)
