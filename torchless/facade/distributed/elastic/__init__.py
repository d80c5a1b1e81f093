"""What launched programs and launchers import from PyTorch's elastic agent. `launcher` does the work."""
