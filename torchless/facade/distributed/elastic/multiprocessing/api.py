"""A job that a signal ended."""


class SignalException(Exception):
    """Caught by launchers. mpiexec handles signals itself, so torchless does not raise it."""
