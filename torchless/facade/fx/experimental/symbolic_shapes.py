"""Questions about sizes that may be symbols under PyTorch's tracer. Here they are plain values."""

guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = bool
