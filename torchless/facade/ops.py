"""ATen's operators and those that `torch.library` defined, as `torch.ops.namespace.name`."""

from torch._ops import _OpNamespace


def load_library(path: str) -> None:
    from torchless import extensions

    extensions.load_library(path)


def __getattr__(name: str) -> _OpNamespace:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, _OpNamespace(name))
