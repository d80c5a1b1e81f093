"""Checks our calls of cuBLASLt against its header and the library itself, as far as that goes without a card.

python tests/executors/real_cublas.py   # needs g++, the `cublas` extra, nvidia-cuda-crt and nvidia-cuda-cccl
"""

import ctypes
import itertools
import subprocess

from torchless.engine.backends.nvidia import cublas
from torchless.engine.backends.nvidia.nvrtc_compiler import from_packages

NAMES = {
    "CUBLAS_": "COMPUTE_32F COMPUTE_64F COMPUTE_32I COMPUTE_32F_FAST_TF32",
    "CUBLAS_STATUS_": "ALLOC_FAILED INVALID_VALUE ARCH_MISMATCH NOT_SUPPORTED",
    "CUBLASLT_": "EPILOGUE_DEFAULT EPILOGUE_BIAS EPILOGUE_GELU REDUCTION_SCHEME_COMPUTE_TYPE",
    "CUBLASLT_MATMUL_DESC_": "TRANSA TRANSB EPILOGUE BIAS_POINTER A_SCALE_POINTER B_SCALE_POINTER",
    "CUBLASLT_MATRIX_LAYOUT_": "BATCH_COUNT STRIDED_BATCH_OFFSET",
    "CUBLASLT_MATMUL_PREF_": "MAX_WORKSPACE_BYTES REDUCTION_SCHEME_MASK",
}
TYPES = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF", "int8": "8I", "int32": "32I"}
TYPES |= {"float8_e4m3fn": "8F_E4M3", "float8_e5m2": "8F_E5M2"}
RESULT, FIELDS = "cublasLtMatmulHeuristicResult_t", ("algo", "workspaceSize", "state", "wavesCount", "reserved")

ours = cublas._HeuristicResult
values = {prefix + name: getattr(cublas, f"_{name}") for prefix, names in NAMES.items() for name in names.split()}
values |= {f"CUDA_R_{TYPES[name]}": value for name, value in cublas.TYPES.items()}
values |= {f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES": at for name, at in zip("ABCD", cublas._MIN_ALIGNMENTS)}
values |= {
    f"offsetof({RESULT}, {name})": getattr(ours, field).offset for name, (field, _) in zip(FIELDS, ours._fields_)
}
values |= {f"sizeof({RESULT})": ctypes.sizeof(ours), "CUBLAS_OP_T": 1}
values["CUBLASLT_EPILOGUE_GELU_BIAS"] = cublas._EPILOGUE_BIAS | cublas._EPILOGUE_GELU
source = "#include <cublasLt.h>\n" + "".join(f"static_assert({name} == {value});\n" for name, value in values.items())
folders = [f"-I{from_packages(f'*/include/{name}').parent}" for name in ("cublasLt.h", "cuda_runtime.h", "crt", "nv")]
subprocess.run(["g++", "-std=c++17", "-fsyntax-only", "-xc++", *folders, "-"], input=source, text=True, check=True)

# The library refuses an attribute that it does not know, or whose size is wrong.
for dtype, count, strides, extras in itertools.product(cublas.TYPES, (1, 3), ((4096, 64, 1), (4096, 1, 64)), (0, 1)):
    matrices = cublas.Matrices(dtype, 4, strides)
    cublas.Matmul(cublas.Gemm((count, 64, 64, 64), *[matrices] * 3, *[bool(extras)] * 4), 4 << 20)
print(
    f"{len(values)} constants agree with the header, and cuBLASLt {cublas._library().cublasLtGetVersion()} takes them"
)
