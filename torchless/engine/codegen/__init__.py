"""From a mapping to a kernel's source."""
