"""Ops that write their own loops."""
