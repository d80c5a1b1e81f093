"""Each such module has a `_backend`, which nothing reads any more."""


def _get_thnn_function_backend() -> None:
    return None
