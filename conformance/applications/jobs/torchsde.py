"""Solves a stochastic equation."""

import torchsde

import torch


class Equation(torch.nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t, y):
        return -y

    def g(self, t, y):
        return y.cos()


noise = torchsde.BrownianInterval(0.0, 1.0, (2, 3), entropy=1, levy_area_approximation="space-time")
results = torchsde.sdeint(Equation(), torch.ones(2, 3), torch.linspace(0, 1, 3), noise, dt=0.25)
