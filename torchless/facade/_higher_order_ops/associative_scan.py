"""State-space models import this, and call it only while they are traced."""

from torch._refusal import refusing

associative_scan = refusing(__name__, "associative_scan", "it belongs to PyTorch's tracer; write the scan as a loop")
