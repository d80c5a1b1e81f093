"""The public forms of an op, and what stands between them and the op: `__torch_function__` and autocast."""
