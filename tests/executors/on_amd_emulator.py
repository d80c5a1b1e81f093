"""Runs every candidate as AMD's machine code, on the emulator in tinygrad's repository. See docs/contributing.md.

python tests/executors/on_amd_emulator.py gfx1100|gfx1201|gfx950 HIP|LLVM [WORD ...]
"""

import importlib
import os
import sys

arch, compiler, *words = sys.argv[1:]
os.environ.update(TORCHLESS_DEVICE="AMD", DEV=f"MOCKKFD+AMD:{compiler}:{arch}")
every_candidate = importlib.import_module("every_candidate")
importlib.import_module("tinygrad.runtime.ops_amd")  # it loads the emulator if DEV names it now

tinygrad = importlib.import_module("tinygrad")
tinygrad.Device["AMD"]
importlib.import_module("torchless.engine.backends.amd").AMD.interface = "MOCKKFD"
sys.exit(every_candidate.main(words))
