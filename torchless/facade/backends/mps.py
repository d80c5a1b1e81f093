"""Whether the GPU is Apple's."""

import platform

from torch.mps import is_available

is_built = is_available


def is_macos_or_newer(major: int, minor: int) -> bool:
    release = platform.mac_ver()[0]
    return bool(release) and (*map(int, release.split(".")), 0)[:2] >= (major, minor)


def is_macos13_or_newer(minor: int = 0) -> bool:
    return is_macos_or_newer(13, minor)
