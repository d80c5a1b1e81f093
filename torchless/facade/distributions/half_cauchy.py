"""The size of a centred Cauchy distribution."""

from torch.distributions._family import forwarded
from torch.distributions.half_normal import _Folded
from torch.distributions.cauchy import Cauchy


class HalfCauchy(_Folded):
    _unfolded = Cauchy
    mean = variance = forwarded("base_dist.variance")  # both infinite
