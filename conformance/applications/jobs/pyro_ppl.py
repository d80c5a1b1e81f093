"""Fits a mean by variational inference, and samples it by Hamiltonian Monte Carlo."""

import pyro
from pyro import distributions, infer

import torch


def model(data):
    mean = pyro.sample("mean", distributions.Normal(0.0, 1.0))
    with pyro.plate("data", len(data)):
        pyro.sample("seen", distributions.Normal(mean, 1.0), obs=data)


data = torch.randn(8) + 1
fit = infer.SVI(model, infer.autoguide.AutoNormal(model), pyro.optim.Adam({"lr": 0.1}), infer.Trace_ELBO())
chain = infer.MCMC(infer.HMC(model, step_size=0.1, num_steps=3, adapt_step_size=False), 3, 0)
chain.run(data)
results = [[fit.step(data) for _ in range(3)], chain.get_samples()]
