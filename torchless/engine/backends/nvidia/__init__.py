"""NVIDIA's GPUs, through CUDA or tinygrad's own driver."""
