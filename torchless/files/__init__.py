"""Replacing a user's file without losing it, or what is mapped from it. Standard library only."""
