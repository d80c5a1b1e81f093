"""Reading one batch from a dataset, in the main process or in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch.utils.data.dataset import IterableDataset, _fetch_many


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


current_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which DataLoader worker this process is; None in the main process."""
    return current_worker


@dataclass
class Fetcher:
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    stream: Iterator[Any] | None = None

    def rewind(self) -> None:
        if isinstance(self.dataset, IterableDataset):
            self.stream = iter(self.dataset)

    def fetch(self, index: Any) -> Any:
        """The batch at `index`, a list if `batched`. A stream ignores the values and ends with StopIteration."""
        if self.stream is None:
            return self.collate(_fetch_many(self.dataset, index) if self.batched else self.dataset[index])
        if not self.batched:
            return self.collate(next(self.stream))
        # Not islice, which calls `iter` again: a dataset that is its own iterator may rewind then.
        samples = list(map(next, repeat(self.stream, len(index))))
        if len(samples) < len(index):
            self.stream = iter(())  # some iterators start again after they end
            if self.drop_last or not samples:
                raise StopIteration
        return self.collate(samples)
