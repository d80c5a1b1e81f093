"""What families of primitives share: elementwise calls, views, writes, reductions, gathers and transfers."""
