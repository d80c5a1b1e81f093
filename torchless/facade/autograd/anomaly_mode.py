"""Makes backward raise at the first step that gives NaN."""

from torchless.core.tensor import thread_state


def is_anomaly_enabled() -> bool:
    return thread_state.mode.anomaly


class detect_anomaly:
    def __init__(self, check_nan: bool = True) -> None:
        self._wanted, self._previous = (True, check_nan), (is_anomaly_enabled(), thread_state.mode.detects_nan)

    def __enter__(self) -> None:
        thread_state.mode.anomaly, thread_state.mode.detects_nan = self._wanted

    def __exit__(self, *exception: object) -> None:
        thread_state.mode.anomaly, thread_state.mode.detects_nan = self._previous


class set_detect_anomaly(detect_anomaly):
    """Takes effect when it is made, so that it also works as a plain function."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        super().__init__()
        self._wanted = mode, mode and check_nan
        self.__enter__()
