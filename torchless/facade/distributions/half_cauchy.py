"""The size of a centred Cauchy distribution."""

from torch.distributions._family import forwarded
from torch.distributions.cauchy import Cauchy
from torch.distributions.half_normal import _Folded


class HalfCauchy(_Folded):
    _unfolded = Cauchy
    mean = variance = forwarded("base_dist.variance")  # both infinite
