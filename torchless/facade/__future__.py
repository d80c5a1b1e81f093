"""Whether converting a module, as `to` and `half` do, replaces its parameters or swaps their contents."""

_overwrites = _swaps = False


def set_overwrite_module_params_on_conversion(value: bool) -> None:
    global _overwrites
    _overwrites = value


def get_overwrite_module_params_on_conversion() -> bool:
    return _overwrites


def set_swap_module_params_on_conversion(value: bool) -> None:
    global _swaps
    _swaps = value


def get_swap_module_params_on_conversion() -> bool:
    return _swaps
