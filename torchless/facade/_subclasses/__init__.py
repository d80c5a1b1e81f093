"""The tensor subclasses of PyTorch's tracer, which libraries test for."""

from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
