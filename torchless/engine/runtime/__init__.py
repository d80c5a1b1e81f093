"""What every device has: memory, the kernel cache and plans."""
