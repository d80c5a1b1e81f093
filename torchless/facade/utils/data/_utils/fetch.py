"""Reading one batch from a dataset, in the main process or in a worker."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

from torch.utils.data.dataset import _fetch_many


class _BaseDatasetFetcher:
    def __init__(self, dataset: Any, auto_collation: bool, collate_fn: Callable[[Any], Any], drop_last: bool) -> None:
        self.dataset, self.auto_collation = dataset, auto_collation
        self.collate_fn, self.drop_last = collate_fn, drop_last


class _MapDatasetFetcher(_BaseDatasetFetcher):
    def fetch(self, possibly_batched_index: Any) -> Any:
        index = possibly_batched_index
        return self.collate_fn(_fetch_many(self.dataset, index) if self.auto_collation else self.dataset[index])


class _IterableDatasetFetcher(_BaseDatasetFetcher):
    def __init__(self, dataset: Any, auto_collation: bool, collate_fn: Callable[[Any], Any], drop_last: bool) -> None:
        super().__init__(dataset, auto_collation, collate_fn, drop_last)
        self.dataset_iter, self.ended = iter(dataset), False

    def fetch(self, possibly_batched_index: Any) -> Any:
        """Only the number of indices counts. Ends with StopIteration."""
        if self.ended:  # some iterators start again after they end
            raise StopIteration
        if not self.auto_collation:
            return self.collate_fn(next(self.dataset_iter))
        # Not islice, which calls `iter` again: a dataset that is its own iterator may rewind then.
        samples = list(map(next, repeat(self.dataset_iter, len(possibly_batched_index))))
        self.ended = len(samples) < len(possibly_batched_index)
        if self.ended and (self.drop_last or not samples):
            raise StopIteration
        return self.collate_fn(samples)


class _DatasetKind:
    Map, Iterable = 0, 1

    @staticmethod
    def create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool) -> Any:
        fetcher = _MapDatasetFetcher if kind == _DatasetKind.Map else _IterableDatasetFetcher
        return fetcher(dataset, auto_collation, collate_fn, drop_last)
