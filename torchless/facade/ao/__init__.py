"""What float models need of PyTorch's quantisation, so that they can be built and run."""

from torch._submodules import import_on_access

__getattr__ = import_on_access(__name__)
