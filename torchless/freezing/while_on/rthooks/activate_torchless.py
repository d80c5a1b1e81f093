"""Runs before the application, which has no start-up files."""

__import__("torchless").activate()  # binds no name, since this shares the application's globals
