"""There is never an `xpu` device: an Intel GPU is reached through OpenCL, as `cuda`."""


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def empty_cache() -> None:
    """As in PyTorch without such a device, this and seeding do nothing."""


def manual_seed(seed: int) -> None: ...


manual_seed_all = manual_seed
is_initialized = is_available
