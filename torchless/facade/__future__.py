"""Whether converting a module, as `to` and `half` do, replaces its parameters instead of changing them in place."""

_overwrites = False


def set_overwrite_module_params_on_conversion(value: bool) -> None:
    global _overwrites
    _overwrites = value


def get_overwrite_module_params_on_conversion() -> bool:
    return _overwrites
