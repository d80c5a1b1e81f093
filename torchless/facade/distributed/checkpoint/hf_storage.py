"""Some releases of transformers import these whenever torch.distributed is available."""

from torch._refusal import refusing

for _name in ("HuggingFaceStorageReader", "HuggingFaceStorageWriter"):
    globals()[_name] = refusing(__name__, _name, "nothing is sharded, so use save_pretrained and from_pretrained")
