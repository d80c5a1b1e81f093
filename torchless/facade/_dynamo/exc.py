"""The errors of PyTorch's tracer, which programs catch."""


class TorchDynamoException(RuntimeError):
    pass


class RecompileError(TorchDynamoException):
    """Under `config.error_on_recompile`."""


class Unsupported(TorchDynamoException):
    """Never raised: what cannot be replayed runs as Python, even with `fullgraph=True`."""
