"""Ops on single values, one file per family."""
