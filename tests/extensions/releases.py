"""`make check-releases` runs these tests under each release of torchvision, and the early ones lack some features."""

import pytest
import torchvision

RELEASE = int(torchvision.__version__.split(".")[1])


def since(release):
    return pytest.mark.skipif(release > RELEASE, reason=f"needs torchvision 0.{release}")
