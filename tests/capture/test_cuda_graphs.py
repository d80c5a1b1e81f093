"""`torch.cuda.CUDAGraph`. PyTorch needs a card for it, so each replay is compared with the eager work."""

import copy

import pytest

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def on_gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU's back end")
    torch.manual_seed(0)


def test_capturing_runs_nothing_and_replays_use_the_same_tensors(device):
    x, total, graph = torch.ones(5, device=device), torch.zeros(5, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        doubled = x * 2
        total += doubled + 1
    assert not torch.cuda.is_current_stream_capturing() and total.tolist() == [0] * 5
    graph.replay()
    earlier = doubled + 0
    x.copy_(torch.arange(5.0))
    graph.replay()
    assert (earlier.tolist(), doubled.tolist(), total.tolist()) == ([2] * 5, [0, 2, 4, 6, 8], [4, 6, 8, 10, 12])


def test_a_captured_training_step_trains_as_an_eager_one(device):
    def step(model, optimiser, x):
        optimiser.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimiser.step()
        return loss

    eager = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2))
    captured, x, graph = copy.deepcopy(eager).to(device), torch.randn(4, 6).to(device), torch.cuda.CUDAGraph()
    optimisers = [
        torch.optim.Adam(model.parameters(), 0.1, capturable=model is captured) for model in (eager, captured)
    ]
    step(eager, optimisers[0], x.cpu()), step(captured, optimisers[1], x)
    with torch.cuda.graph(graph):
        loss = step(captured, optimisers[1], x)
    for batch in torch.randn(4, 4, 6):
        x.copy_(batch), graph.replay()
        assert_close(loss.cpu(), step(eager, optimisers[0], batch))
    assert_close(captured.state_dict(), eager.state_dict(), check_device=False)


def test_each_replay_draws_the_next_random_numbers(device):
    wanted, graph = [torch.rand(7, device=device) for _ in range(3)], torch.cuda.CUDAGraph()
    torch.manual_seed(0)
    with torch.cuda.graph(graph):
        drawn = torch.rand(7, device=device)
    for numbers in wanted:
        graph.replay()
        assert drawn.equal(numbers)


def test_a_replay_sees_weights_that_have_changed(device):
    x, weight, graph = (
        torch.randn(1, 8, 5, 5).to(device),
        torch.empty(8, 8, 3, 3, device=device),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        y = functional.conv2d(x, weight).relu()
    for values in torch.randn(3, *weight.shape):
        weight.copy_(values), graph.replay()
        assert y.equal(functional.conv2d(x, weight).relu())


def test_what_cannot_be_captured_raises(device):
    x, graph = torch.ones(3, device=device), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"), torch.cuda.graph(graph):
        x.sum().item()
    with pytest.raises(RuntimeError, match="needs a capture"):
        graph.replay()
    with torch.cuda.graph(graph):
        x += 1
    with pytest.raises(RuntimeError, match="holds a capture already"):
        graph.capture_begin()
    graph.replay(), graph.reset()
    assert x.tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="needs a capture"):
        graph.replay()


def test_a_graphed_module_has_its_gradients(device):
    eager = nn.Linear(6, 2)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager).to(device), (torch.ones(4, 6, device=device),))
    for batch in torch.randn(3, 4, 6):
        eager(batch).square().sum().backward(), graphed(batch.to(device)).square().sum().backward()
    assert_close(graphed.weight.grad.cpu(), eager.weight.grad)
