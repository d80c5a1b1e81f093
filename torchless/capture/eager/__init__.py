"""Replays small work on the CPU that comes again, without `torch.compile`. Only our own code is skipped."""
