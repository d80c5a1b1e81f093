"""Libraries test for fake tensors, which only PyTorch's tracer makes."""

from torch._refusal import refusing

FakeTensor = refusing(__name__, "FakeTensor", 'use device="meta" for tensors without data')
FakeTensorMode = refusing(__name__, "FakeTensorMode", 'use `with torch.device("meta")` for tensors without data')


def is_fake(value: object) -> bool:
    return False
