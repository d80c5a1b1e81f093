"""What torchaudio asks its binary about the build. Before 2.11 it imports this as `torchaudio.lib._torchaudio`."""


def cuda_version() -> int | None:
    return None


def is_align_available() -> bool:
    return True


def is_rir_available() -> bool:
    return False
