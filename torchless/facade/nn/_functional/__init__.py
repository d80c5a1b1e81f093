"""The functions of `torch.nn.functional` that are compositions of other tensor operations."""
