"""Does it give the same numbers? Records a script under PyTorch and under torchless, and finds where they part."""
