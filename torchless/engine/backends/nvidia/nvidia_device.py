"""What NVIDIA's GPUs have in common, whichever driver serves them: the compiler, the tiles and the peak rates."""

from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.uop.ops import Ops

from torchless.engine import tinygrad_compat
from torchless.engine.backends.common.gpu_device import GpuDevice
from torchless.engine.backends.nvidia import nvrtc_compiler
from torchless.engine.backends.nvidia.nvidia_builder import NvidiaBuilder
from torchless.engine.runtime.candidates import AttentionTiles, Candidates, Scheduled, Tiles
from torchless.errors import DeviceError

_TILES = (
    Tiles(128, 128, 32, (2, 4), 2, tensor_cores=True),
    Tiles(64, 64, 32, (2, 2), 4, tensor_cores=True),
    Tiles(128, 64, 32, (2, 2), 3, tensor_cores=True),
    Tiles(64, 128, 32, (2, 2), 3, tensor_cores=True),
    Tiles(16, 64, 32, (1, 4), 4, tensor_cores=True),
)
_ATTENTION = (
    AttentionTiles(64, 64, widest_head=128, tensor_cores=True),
    AttentionTiles(64, 32, tensor_cores=True),
    AttentionTiles(128, 64, widest_head=64, tensor_cores=True),
)
_ON_TENSOR_CORES = Candidates((*_TILES, Scheduled(tensor_cores=True)), _TILES, _ATTENTION)


class NvidiaDevice(GpuDevice):
    builder_class = NvidiaBuilder
    most_threads = 1024

    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        if type(self.renderer) is not CUDARenderer:
            raise DeviceError(f"{self.backend} is set to tinygrad's {type(self.renderer).__name__}, and needs NVRTC")
        compiler = nvrtc_compiler.Nvrtc(self.renderer.target.arch, self._has_older_driver())
        tinygrad_compat.replace_compiler(runtime, compiler)
        self.identity += f" NVRTC {nvrtc_compiler.compiler_version()} {compiler.ptx}"
        self.capability = divmod(int(compiler.arch[3:]), 10)
        fused = {Ops.MULACC: lambda a, b, c, dtype: f"fma({a},{b},{c})"}
        self._exact_renderer = tinygrad_compat.extended(self._exact_renderer, fused)

    @classmethod
    def toolkit(cls) -> tuple[str, str]:
        return "cuda", "{}.{}".format(*nvrtc_compiler.compiler_version())

    def candidates(self, dtype: DType) -> Candidates:
        has_fragments = dtype in (dtypes.float16, dtypes.bfloat16) and self.capability >= (8, 0)
        return _ON_TENSOR_CORES if has_fragments else super().candidates(dtype)

    def _has_older_driver(self) -> bool:
        return False
