"""Lists the public names of real PyTorch's main namespaces, for `torchless scan`. `make record` runs it."""

import inspect
import pkgutil
import textwrap
from pathlib import Path

_FILE = Path(__file__).parents[1] / "torchless/porting/pytorch_names.txt"
_NAMESPACES = (
    "torch",
    "torch.Tensor",
    "torch.nn",
    "torch.nn.functional",
    "torch.nn.init",
    "torch.nn.utils",
    "torch.linalg",
    "torch.fft",
    "torch.special",
    "torch.autograd",
    "torch.optim",
    "torch.optim.lr_scheduler",
    "torch.distributions",
    "torch.utils.data",
    "torch.cuda",
)


def _public_names(namespace: str) -> list[str]:
    owner = pkgutil.resolve_name(namespace)

    def belongs(name: str) -> bool:
        value = getattr(owner, name, None)
        home = getattr(value, "__module__", None) or "torch"
        return inspect.isclass(owner) or (callable(value) and home.startswith("torch"))

    return [name for name in dir(owner) if not name.startswith("_") and belongs(name)]


if __name__ == "__main__":
    lists = (f"{name}:\n{textwrap.fill(' '.join(_public_names(name)), 120)}\n" for name in _NAMESPACES)
    _FILE.write_text("\n".join(lists))
