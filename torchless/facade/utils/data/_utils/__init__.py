"""The parts of the DataLoader that users import from this private place in PyTorch. torchdata's is built of them."""

import atexit

from torch.utils.data._utils import collate, fetch, pin_memory, signal_handling, worker

HAS_NUMPY = True
MP_STATUS_CHECK_INTERVAL = 5.0
python_exit_status = False
atexit.register(globals().update, python_exit_status=True)
