"""The one DataPipe that accelerate tests for."""

from torch._refusal import refusing

ShufflerIterDataPipe = refusing(__name__, "ShufflerIterDataPipe", "torchless has no DataPipes. Use an IterableDataset.")
