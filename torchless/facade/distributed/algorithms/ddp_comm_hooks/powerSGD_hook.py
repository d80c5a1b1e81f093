"""accelerate imports these whenever a communication hook is chosen."""

from torch._refusal import refusing

for _name in ("PowerSGDState", "powerSGD_hook", "batched_powerSGD_hook"):
    globals()[_name] = refusing(__name__, _name, "use fp16_compress_hook or bf16_compress_hook, or no hook")
