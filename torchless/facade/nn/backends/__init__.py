"""What modules that PyTorch pickled before 1.3 refer to."""
