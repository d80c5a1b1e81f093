"""Names that libraries mention. Exporting needs PyTorch's tracer."""

from torch._refusal import refusing

for _name in ("Dim", "ExportedProgram", "export", "load", "save"):
    globals()[_name] = refusing(__name__, _name, "exporting needs PyTorch's tracer; run this step under PyTorch")
