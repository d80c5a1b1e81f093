"""Sobol's sequence needs a table of direction numbers, which is not shipped. BoTorch reads the limits first."""

from torch._refusal import refusing

SobolEngine = refusing(__name__, "SobolEngine", "use scipy.stats.qmc.Sobol", MAXDIM=21201, MAXBIT=30)
