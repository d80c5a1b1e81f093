"""Packages import this for their rules for export, which never run here."""

from torch._refusal import refusing

select, squeeze, unsqueeze = (
    refusing(__name__, name, "exporting needs PyTorch's tracer") for name in ("select", "squeeze", "unsqueeze")
)
