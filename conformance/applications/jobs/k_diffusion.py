"""Samples with three solvers."""

from k_diffusion import sampling

import torch

sigmas, noise = sampling.get_sigmas_karras(4, 0.1, 10), torch.randn(1, 3, 4, 4)
solvers = (sampling.sample_euler_ancestral, sampling.sample_dpmpp_2m, sampling.sample_dpmpp_2m_sde)
results = [solve(lambda x, sigma: x.tanh(), noise, sigmas) for solve in solvers]
