"""What float models need of PyTorch's quantisation, so that they can be built and run."""
