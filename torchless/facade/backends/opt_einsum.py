"""`einsum` never consults the opt_einsum package here."""

enabled, strategy = False, None


def is_available() -> bool:
    return False
