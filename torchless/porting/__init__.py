"""Tools for moving a PyTorch project to torchless: will it run, are the numbers the same, where does the time go."""
