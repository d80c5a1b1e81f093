"""What `importlib.metadata` reports for `torch` while torchless is on."""

import os
from importlib.metadata import PathDistribution
from pathlib import Path

from torchless.hook.location import FACADE

TORCH_RELEASE = "2.13.0"
TORCH_VERSION = f"{TORCH_RELEASE}+torchless"


class FacadeDistribution(PathDistribution):
    """It has a folder on disk, since PyInstaller copies that."""

    def __init__(self) -> None:
        super().__init__(Path(__file__).with_name("torch.dist-info"))

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        parts = Path(path).parts
        return Path(FACADE, *parts[1:]) if parts[:1] == ("torch",) else Path(FACADE).parent / path
