"""What PyInstaller takes for `torch`, since it does not ask import hooks. The application never runs it."""
