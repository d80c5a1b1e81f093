"""What the processor can do."""


def get_cpu_capability() -> str:
    from llvmlite.binding import get_host_cpu_features

    has = get_host_cpu_features().get
    if all(has(f"avx512{part}") for part in ("vl", "bw", "dq")):
        return "AVX512"
    return "AVX2" if has("avx2") and has("fma") else "DEFAULT"
