"""Keys and values through which ranks find each other. Values are bytes, and are never unpickled."""

from torch.distributed._stores.file_store import FileStore
from torch.distributed._stores.store import HashStore, PrefixStore, Store
from torch.distributed._stores.tcp_store import TCPStore
