"""torchaudio looks for its binaries before it asks torchless to load them, and its release decides what is served."""

from PyInstaller.config import CONF
from PyInstaller.utils.hooks import copy_metadata

from torchless.freezing import empty_binaries

datas = [*empty_binaries("torchaudio", CONF["workpath"]), *copy_metadata("torchaudio")]
