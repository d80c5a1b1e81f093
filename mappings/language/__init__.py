"""How to write a mapping: declarations, the kernel interface, and how values are represented."""
