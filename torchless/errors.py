"""The errors that torchless adds to PyTorch's. A leaf module, so that every layer may import it."""


class UnsupportedError(NotImplementedError):
    """PyTorch can do this and torchless cannot."""


class DeviceError(RuntimeError):
    """The device that `TORCHLESS_DEVICE` asks for is unknown or unusable."""


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for an allocation. Served as `torch.OutOfMemoryError`."""
