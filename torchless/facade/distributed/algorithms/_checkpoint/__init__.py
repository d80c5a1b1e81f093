"""Activation checkpointing, as a wrapper around modules."""
