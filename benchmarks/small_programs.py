"""Workloads for speed.py: programs of small tensors, whose time is mostly the host's.

They need diffusers and torchvision on both sides.
"""

import numpy as np
from everyday import Step, _adam, _mlp, _train, host, integers, noise

import torch
import torch.nn.functional as F
from torch import nn


def char_rnn(device: str) -> Step:
    """Three steps of training a `GRUCell` on 32 characters, one at a time."""
    embed, cell, head = layers = nn.ModuleList([nn.Embedding(65, 32), nn.GRUCell(32, 128), nn.Linear(128, 65)]).to(
        device
    )

    def loss(i: int) -> torch.Tensor:
        text, state, total = integers(i, 65, 33, 16).to(device), None, torch.zeros((), device=device)
        for t in range(32):
            state = cell(embed(text[t]), state)
            total = total + F.cross_entropy(head(state), text[t + 1])
        return total / 32

    return _train(_adam(layers.parameters()), loss, 3)


def vae_train(device: str) -> Step:
    """Eight steps of a variational autoencoder of digits."""
    encoder, decoder = model = nn.ModuleList([_mlp(784, 400, 40), _mlp(20, 400, 784)]).to(device)

    def loss(i: int) -> torch.Tensor:
        images = noise(i, 64, 784).to(device).sigmoid()
        mean, log_variance = encoder(images).chunk(2, 1)
        decoded = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return F.binary_cross_entropy(decoded, images, reduction="sum") + divergence

    return _train(_adam(model.parameters()), loss, 8)


def linear_regression(device: str) -> Step:
    """200 steps of gradient descent written out by hand, on 100 points."""
    x, y = noise(0, 100, 3).to(device), noise(1, 100, 1).to(device)
    weight, bias = (torch.zeros(shape, device=device, requires_grad=True) for shape in ((3, 1), (1,)))

    def step(i: int) -> np.ndarray:
        for _ in range(200):
            ((x @ weight + bias - y) ** 2).mean().backward()
            with torch.no_grad():
                for parameter in (weight, bias):
                    parameter.sub_(0.01 * parameter.grad)
                    parameter.grad.zero_()
        return host(weight).copy()

    return step


def lbfgs(device: str) -> Step:
    """Ten iterations of L-BFGS with a line search, for a logistic regression."""
    x, y = noise(0, 500, 20).to(device) * torch.logspace(-1, 1, 20, device=device), integers(0, 3, 500).to(device)

    def step(i: int) -> np.ndarray:
        model = nn.Linear(20, 3).to(device)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        optimizer.step(closure)
        return host(closure()[None])

    return step


def maml(device: str) -> Step:
    """Three steps of meta-learning on four tasks, through each task's own gradient step."""
    model = _mlp(1, 40, 40, 1).to(device)
    weights = dict(model.named_parameters())

    def error(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(torch.func.functional_call(model, weights, (x,)), x.sin())

    def adapted(x: torch.Tensor) -> torch.Tensor:
        slopes = torch.autograd.grad(error(weights, x), list(weights.values()), create_graph=True)
        return error({name: weights[name] - 0.01 * slope for name, slope in zip(weights, slopes, strict=True)}, x)

    return _train(_adam(model.parameters()), lambda i: sum(map(adapted, noise(i, 4, 10, 1).to(device))), 3)


def per_sample_gradients(device: str) -> Step:
    """`vmap` of `grad` over eight batches of 64, for a small classifier."""
    model = _mlp(20, 64, 3).to(device)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights: dict[str, torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, (x[None],)), y[None])

    gradients, labels = torch.func.vmap(torch.func.grad(loss), (None, 0, 0)), integers(0, 3, 64).to(device)
    return lambda i: host([gradients(weights, x, labels) for x in noise(i, 8, 64, 20).to(device)][-1]["0.bias"])


class _Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * (ctx.saved_tensors[0].abs() < 1)


def straight_through(device: str) -> Step:
    """Twenty steps of three layers whose weights a custom `autograd.Function` rounds."""
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)).to(device)

    def loss(i: int) -> torch.Tensor:
        x = noise(i, 32, 64).to(device)
        for layer in layers:
            x = F.linear(x, _Quantise.apply(layer.weight), layer.bias).relu()
        return x.mean()

    return _train(torch.optim.SGD(layers.parameters(), 1e-6), loss, 20)


def word2vec(device: str) -> Step:
    """Ten steps of skip-gram with sparse embeddings and `SparseAdam`."""
    words, contexts = tables = nn.ModuleList(nn.Embedding(10000, 100, sparse=True) for _ in range(2)).to(device)

    def loss(i: int) -> torch.Tensor:
        ids = integers(i, 10000, 128, 7).to(device)
        scores = torch.bmm(contexts(ids[:, 1:]), words(ids[:, 0])[:, :, None])[..., 0]
        return -(F.logsigmoid(scores[:, 0]) + F.logsigmoid(-scores[:, 1:]).sum(1)).mean()

    return _train(torch.optim.SparseAdam(list(tables.parameters())), loss, 10)


def yolo_loss(device: str) -> Step:
    """Eight steps of a detector's loss, for 60 boxes on a grid."""
    grid = noise(0, 8, 3, 20, 20, 25).to(device).requires_grad_()

    def loss(i: int) -> torch.Tensor:
        cells = torch.unravel_index(torch.arange(60, device=device) * 151 + i % 100, grid.shape[:-1])
        found, (centre, size) = grid[cells], noise(i, 2, 60, 2).to(device).sigmoid()
        xy, wh = found[:, :2].sigmoid() * 2 - 0.5, (found[:, 2:4].sigmoid() * 2) ** 2
        shared = (
            (torch.min(xy + wh / 2, centre + size / 2) - torch.max(xy - wh / 2, centre - size / 2)).clamp(0).prod(1)
        )
        overlap, present = shared / (wh.prod(1) + size.prod(1) - shared), torch.zeros_like(grid[..., 4])
        present[cells] = overlap.detach()
        classes = F.binary_cross_entropy_with_logits(found[:, 5:], F.one_hot(cells[3], 20).float())
        return (1 - overlap).mean() + F.binary_cross_entropy_with_logits(grid[..., 4], present) + classes

    return _train(torch.optim.SGD([grid], 1e-6), loss, 8)


def weight_average(device: str) -> Step:
    """A moving average of MobileNetV3's weights, and the norm of each."""
    from torchvision.models import mobilenet_v3_small

    model, average = (mobilenet_v3_small().to(device) for _ in range(2))

    @torch.no_grad()
    def step(i: int) -> np.ndarray:
        for kept, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if kept.is_floating_point():
                kept.mul_(0.99).add_(new, alpha=0.01)
        return np.array([weight.norm().item() + weight.abs().max().item() for weight in average.parameters()])

    return step


def confusion_matrix(device: str) -> Step:
    """Evaluating a classifier on 2,000 digits, and counting its answers one by one."""
    model = _mlp(784, 128, 10).eval().to(device)
    digits = torch.utils.data.TensorDataset(noise(0, 2000, 784), integers(0, 10, 2000))

    @torch.no_grad()
    def step(i: int) -> np.ndarray:
        counts = torch.zeros(10, 10)
        for images, labels in torch.utils.data.DataLoader(digits, 100):
            for label, guess in zip(labels, model(images.to(device)).argmax(1).cpu(), strict=True):
                counts[label, guess] += 1
        return host(counts.sum(1))

    return step


def gru_stream(device: str) -> Step:
    """150 frames through two GRU layers, one at a time."""
    model = nn.GRU(40, 64, 2).to(device)

    @torch.no_grad()
    def step(i: int) -> np.ndarray:
        state = None
        for frame in noise(i, 150, 1, 1, 40).to(device):
            state = model(frame, state)[1]
        return host(state)

    return step


def tiny_encoder(device: str) -> Step:
    """Thirty calls of an `nn.TransformerEncoder` of width 64, on 20 tokens."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval().to(device)
    return torch.no_grad()(lambda i: np.stack([host(model(x)) for x in noise(i, 30, 1, 20, 64).to(device)]))


def scheduler(device: str) -> Step:
    """25 guided steps of diffusers' DPM-Solver on a latent of 64 px, without a model."""
    from diffusers import DPMSolverMultistepScheduler

    solver = DPMSolverMultistepScheduler()

    def step(i: int) -> np.ndarray:
        solver.set_timesteps(25, device)
        latent, predicted = noise(i, 1, 4, 64, 64).to(device), noise(i, 2, 4, 64, 64).to(device)
        for timestep in solver.timesteps:
            plain, prompted = predicted.chunk(2)
            latent = solver.step(plain + 7 * (prompted - plain), timestep, latent).prev_sample
        return host(latent)

    return step


def kalman(device: str) -> Step:
    """200 updates of a Kalman filter with four states."""
    one = torch.eye(4, device=device)
    move, see = one + 0.1 * one.roll(2, 1).triu(), one[:2]

    def step(i: int) -> np.ndarray:
        state, spread = torch.zeros(4, device=device), one
        for reading in noise(i, 200, 2).to(device):
            state, spread = move @ state, move @ spread @ move.T + 0.01 * one
            gain = spread @ see.T @ torch.linalg.inv(see @ spread @ see.T + one[:2, :2])
            state, spread = state + gain @ (reading - see @ state), (torch.eye(4, device=device) - gain @ see) @ spread
        return host(state)

    return step


def sinkhorn(device: str) -> Step:
    """100 rounds of Sinkhorn's algorithm between 100 and 120 points."""

    def step(i: int) -> np.ndarray:
        cost = torch.cdist(noise(i, 100, 2).to(device), noise(i + 1, 120, 2).to(device)) ** 2
        v = torch.zeros(120, device=device)
        for _ in range(100):
            u = -0.1 * ((v[None] - cost) / 0.1).logsumexp(1)
            v = -0.1 * ((u[:, None] - cost) / 0.1).logsumexp(0)
        return host(v)

    return step


def farthest_points(device: str) -> Step:
    """Samples 128 points from each of four clouds of 2,048."""
    clouds = torch.arange(4, device=device)

    def step(i: int) -> np.ndarray:
        points, nearest = noise(i, 4, 2048, 3).to(device), torch.full((4, 2048), 1e10, device=device)
        chosen = torch.zeros_like(clouds)
        for _ in range(128):
            distance = (points - points[clouds, chosen].view(4, 1, 3)).square().sum(-1)
            is_nearer = distance < nearest
            nearest[is_nearer] = distance[is_nearer]
            chosen = nearest.max(-1).indices
        return host(nearest)

    return step


def pca(device: str) -> Step:
    """Principal components of 3,000 rows, a least-squares fit on them, medians and correlations."""

    def step(i: int) -> np.ndarray:
        x = noise(i, 3000, 50).to(device) * torch.linspace(1, 5, 50, device=device)
        x = x - x.mean(0)
        scores = x @ torch.linalg.eigh(torch.cov(x.T)).eigenvectors[:, -5:]
        fitted = scores @ torch.linalg.lstsq(scores, x[:, -1:]).solution
        return host(torch.cat([fitted[:, 0], x.median(0).values, torch.corrcoef(x.T)[0]]))

    return step
