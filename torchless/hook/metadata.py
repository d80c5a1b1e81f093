"""What `importlib.metadata` reports for `torch` while torchless is on."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from torchless.hook.location import FACADE

TORCH_RELEASE = "2.13.0"
TORCH_VERSION = f"{TORCH_RELEASE}+torchless"


def core_metadata(version: str, summary: str) -> str:
    return f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nSummary: {summary}\n"


class FacadeDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {
            "METADATA": core_metadata(TORCH_VERSION, "PyTorch's API, served by torchless"),
            "top_level.txt": "torch\n",
        }
        return files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        parts = Path(path).parts
        return Path(FACADE, *parts[1:]) if parts[:1] == ("torch",) else Path(FACADE).parent / path
