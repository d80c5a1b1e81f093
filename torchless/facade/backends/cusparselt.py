"""cuSPARSELt is never used."""


def is_available() -> bool:
    return False


def version() -> None:
    return None
