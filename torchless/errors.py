"""The errors that torchless adds to PyTorch's. A leaf module, so that every layer may import it."""


class UnsupportedError(NotImplementedError):
    """PyTorch can do this and torchless cannot."""


class UnloadableLibraryError(UnsupportedError, OSError):
    """A binary for PyTorch. Packages that can do without theirs catch `OSError`."""


class UnsupportedImportError(UnsupportedError, ImportError):
    """Raised while a module is imported. Programs that can do without that module catch `ImportError`."""


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Raised in code that is ready for a name to be missing."""


class DeviceError(RuntimeError):
    """The device that `TORCHLESS_DEVICE` asks for is unknown or unusable."""


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for an allocation. Served as `torch.OutOfMemoryError`."""


class CommandError(Exception):
    """A `torchless` command cannot do its job. The message is all that the user needs, so no traceback is shown."""
