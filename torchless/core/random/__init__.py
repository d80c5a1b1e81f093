"""Streams of random numbers, and the generators that hold them."""
