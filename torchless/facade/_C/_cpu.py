"""Libraries look here for questions about the CPU before they ask `torch.cpu`. PyTorch has moved those away."""
