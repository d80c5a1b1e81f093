"""A failed job."""


class ChildFailedError(Exception):
    """A rank of a launched job failed."""
