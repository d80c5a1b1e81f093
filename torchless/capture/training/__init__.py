"""Replays calls that record gradients, and their backward passes."""
