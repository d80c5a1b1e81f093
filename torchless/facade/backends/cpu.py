"""What the processor can do."""

from torchless.engine.codegen.llvm import cpu_features


def get_cpu_capability() -> str:
    if cpu_features() >= {"avx512vl", "avx512bw", "avx512dq"}:
        return "AVX512"
    return "AVX2" if cpu_features() >= {"avx2", "fma"} else "DEFAULT"
