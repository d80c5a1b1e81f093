"""Answers as a PyTorch that was built without an engine for quantised tensors."""

engine = "none"
supported_engines = ["none"]
