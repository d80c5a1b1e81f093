"""The release of PyTorch whose API is served. `cuda` and `hip` are None: no binary built for them can load."""

__version__ = "2.13.0+torchless"
debug = False
git_version = "Unknown"
cuda: str | None = None
hip: str | None = None
rocm: str | None = None
xpu: str | None = None
