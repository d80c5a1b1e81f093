"""Where the code lies that is served under other names."""

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
FACADE = os.path.join(PACKAGE, "facade")
BINARY_MODULES = {
    "functorch": os.path.join(PACKAGE, "extensions", "functorch.py"),
    "torchaudio.lib._torchaudio": os.path.join(PACKAGE, "extensions", "audio_build.py"),
}
