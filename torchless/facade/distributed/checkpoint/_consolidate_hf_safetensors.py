"""From shards in safetensors files to whole tensors in such files."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, file_name, put_all_in_place, write_index
from torch.distributed.checkpoint.state_dict_loader import blank, load


def consolidate_safetensors_files(
    input_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    fqn_to_index_mapping: Mapping[str, int],
    num_threads: int = 1,
) -> None:
    """One thread fills one file at a time, in memory."""
    from safetensors.torch import save_file

    metadata = (reader := HuggingFaceStorageReader(input_dir)).read_metadata()
    files = {name: file_name(name, fqn_to_index_mapping) for name in fqn_to_index_mapping}
    with tempfile.TemporaryDirectory(prefix=".", dir=output_dir) as drafts:  # a failure leaves the earlier files
        for file in set(files.values()):
            tensors = {name: blank(metadata.state_dict_metadata[name]) for name in files if files[name] == file}
            load(tensors, storage_reader=reader, no_dist=True)
            save_file(tensors, Path(drafts, file), {"format": "pt"})
        put_all_in_place(Path(output_dir), {file: Path(drafts, file) for file in files.values()})
    write_index(Path(output_dir), files, metadata)
