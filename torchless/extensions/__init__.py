"""The operators of other packages' binaries, served under the same names when a package asks for its binary."""

import os
from importlib import import_module
from pathlib import Path

from torchless.errors import UnloadableLibraryError

_SERVED = {
    "torchvision/_C": "vision",
    "torchvision/image": "image_codecs",
    "torchaudio/lib/_torchaudio": "audio",
    "torchaudio/lib/libtorchaudio": "audio",
}


def load_library(path: str | os.PathLike[str]) -> None:
    stem = Path(path).parent / Path(path).name.partition(".")[0]
    if (module := next((module for ending, module in _SERVED.items() if stem.match(ending)), None)) is None:
        raise UnloadableLibraryError(f"{path} is compiled against PyTorch, so torchless cannot load it")
    import_module(f"{__name__}.{module}")
