"""Peak anonymous memory (RssAnon, so Linux only) while Stable Diffusion's 3.4 GB UNet is loaded from shards and run.

    python benchmarks/loading.py FOLDER

It writes random weights to a temporary folder inside FOLDER, which must be on a disk, and needs 7 GB there.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import diffusers
import numpy as np
from accelerate import init_empty_weights, load_checkpoint_and_dispatch

import torch

CONFIG = {"cross_attention_dim": 768, "sample_size": 64}


def empty_unet() -> torch.nn.Module:
    with init_empty_weights():
        return diffusers.UNet2DConditionModel(**CONFIG)


def write(folder: Path) -> None:
    unet = empty_unet()
    noise = np.random.default_rng(0).standard_normal(1 << 20, np.float32) * np.float32(0.02)
    weights = {name: torch.from_numpy(np.resize(noise, tuple(meta.shape))) for name, meta in unet.state_dict().items()}
    unet.load_state_dict(weights, assign=True)
    unet.save_pretrained(folder, max_shard_size="1GB")


def dispatched(folder: Path, memory: str) -> torch.nn.Module:
    return load_checkpoint_and_dispatch(
        empty_unet(),
        str(next(folder.glob("*.index.json"))),
        device_map="auto",
        max_memory={"cpu": memory},
        no_split_module_classes=diffusers.UNet2DConditionModel._no_split_modules,
        offload_folder=folder / "offload",
    )


WAYS = {
    "from_pretrained": diffusers.UNet2DConditionModel.from_pretrained,
    "load_checkpoint_and_dispatch": lambda folder: dispatched(folder, "8GB"),
    "The same, with all but 500 MB offloaded to disk": lambda folder: dispatched(folder, "500MB"),
}


def anonymous_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(way: str, folder: Path) -> None:
    readings = [anonymous_megabytes()]

    def watch() -> None:
        while True:
            readings.append(anonymous_megabytes())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    unet = WAYS[way](folder)
    loading = max(readings)
    with torch.no_grad():
        result = unet(torch.ones(1, 4, 32, 32), 10, torch.ones(1, 77, 768)).sample.std().item()
    print(f"| {way} | {readings[0]:.0f} | {loading:.0f} | {max(readings):.0f} | {result:.5f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    print("| Way | MB after imports | Peak MB, loading | Peak MB, running | Deviation of the output |")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        for job, *arguments in [(write,), *((measure, way) for way in WAYS)]:
            process = multiprocessing.get_context("fork").Process(target=job, args=(*arguments, Path(folder)))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
