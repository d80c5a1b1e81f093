"""Solves an equation, with the adjoint's gradient."""

from torchdiffeq import odeint_adjoint

import torch

matrix = torch.randn(2, 2, requires_grad=True)
path = odeint_adjoint(
    lambda t, y: y @ matrix, torch.ones(2), torch.linspace(0, 1, 3), rtol=1e-5, adjoint_params=[matrix]
)
results = [path, torch.autograd.grad(path.sum(), matrix)]
