"""Takes the gradient of a Gaussian process's likelihood, and predicts."""

import gpytorch

import torch


class Process(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = (
            gpytorch.means.ConstantMean(),
            gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()),
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


x, y = torch.rand(2, 8)
model = Process(x, y)
gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y).backward()
prediction = model.eval()(torch.rand(3))
results = [[each.grad for each in model.parameters()], prediction.mean, prediction.variance]
