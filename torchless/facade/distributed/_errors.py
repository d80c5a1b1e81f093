"""What goes wrong between ranks, under PyTorch's names."""


class DistError(RuntimeError):
    __module__ = "torch.distributed"


class DistBackendError(DistError):
    """A collective or a message failed."""

    __module__ = "torch.distributed"


class DistNetworkError(DistError):
    """A store cannot be served or reached."""

    __module__ = "torch.distributed"


class DistStoreError(DistError):
    """A store cannot do what was asked, or a key did not appear in time."""

    __module__ = "torch.distributed"
