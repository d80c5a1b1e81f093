"""Takes the place of the hook for PyTorch."""

hiddenimports = ["torchless"]
