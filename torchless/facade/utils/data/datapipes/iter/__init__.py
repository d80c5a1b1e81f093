"""Iterable DataPipes."""
