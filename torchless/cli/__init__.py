"""The `torchless` command."""
