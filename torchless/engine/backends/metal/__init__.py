"""Apple's GPUs."""

import sys

from torchless.engine.backends.common.backend import Backend

METAL = Backend(f"{__name__}.metal_device:MetalDevice", "macOS", lambda: sys.platform == "darwin")
