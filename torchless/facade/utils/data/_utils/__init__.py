"""The parts of the DataLoader that users import from this private place in PyTorch."""

from torch.utils.data._utils import collate, fetch, pin_memory, worker
