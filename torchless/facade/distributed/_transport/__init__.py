"""Moves bytes between ranks. `interface` is all that the rest knows of it, and MPI is its one engine."""
