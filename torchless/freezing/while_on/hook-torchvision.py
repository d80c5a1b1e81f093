"""torchvision looks for its binaries before it asks torchless to load them, and its release decides what is served."""

from PyInstaller.utils.hooks import copy_metadata

from torchless.freezing import files_of

datas = [*files_of("torchvision", ".so", ".pyd"), *copy_metadata("torchvision")]
