"""Logs for TensorBoard. As in PyTorch, importing this needs the `tensorboard` package."""

from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "SummaryWriter"]
