"""Writing logs for TensorBoard. As in PyTorch, importing this needs the `tensorboard` package."""

from __future__ import annotations

import io
import os
import platform
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

import torch
from torch._refusal import refusing
from torchless.closeness import to_array

_GRID_COLUMNS = 8
_BUCKET_LIMITS = 1e-12 * 1.1 ** np.arange(774)  # TensorFlow's, up to 1e20


def _array(value: Any) -> np.ndarray:
    return to_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)


def _pixels(images: np.ndarray, axes: str) -> np.ndarray:
    """One 8-bit picture with its channels last. A batch becomes a grid."""
    axes = axes.upper()
    if len(axes) != images.ndim or len(set(axes)) != len(axes):
        raise AssertionError(f"the format {axes} does not describe an image of the shape {images.shape}")
    absent = "".join(axis for axis in "NC" if axis not in axes)
    images = np.einsum(f"{absent}{axes}->NHWC", images[(None,) * len(absent)])
    count, height, width, channels = images.shape
    columns = min(count, _GRID_COLUMNS)
    cells = np.pad(images, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    grid = cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)
    grid = grid if grid.dtype == np.uint8 else (grid.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    return grid.repeat(3, axis=2) if channels == 1 else grid


class SummaryWriter:
    add_graph = refusing(__name__, "SummaryWriter.add_graph", "it needs torch.jit.trace. Leave the call out.")

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = log_dir or os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{platform.node()}{comment}")
        self._options = max_queue, flush_secs, filename_suffix
        self._files: dict[str, EventFileWriter] = {}  # by folder, each of which TensorBoard shows as a run
        file = self._file()
        if purge_step is not None:
            file.add_event(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_logdir(self) -> str | os.PathLike[str]:
        return self.log_dir

    def _file(self, run: str = "") -> EventFileWriter:
        if run not in self._files:
            self._files[run] = EventFileWriter(os.path.join(self.log_dir, run), *self._options)
        return self._files[run]

    def _write(self, summary: Summary, step: Any, walltime: float | None, run: str = "") -> None:
        moment = time.time() if walltime is None else walltime
        self._file(run).add_event(Event(summary=summary, step=0 if step is None else int(step), wall_time=moment))

    def _write_value(self, tag: str, step: Any, walltime: float | None, run: str = "", **content: Any) -> None:
        self._write(Summary(value=[Summary.Value(tag=tag, **content)]), step, walltime, run)

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        number = float(_array(scalar_value).item())
        if new_style:
            tensor = make_tensor_proto(np.float64(number) if double_precision else np.float32(number))
            metadata = {"plugin_data": {"plugin_name": "scalars"}}
            self._write_value(tag, global_step, walltime, tensor=tensor, metadata=metadata)
        else:
            self._write_value(tag, global_step, walltime, simple_value=number)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            run = f"{main_tag.replace('/', '_')}_{tag}"
            self._write_value(main_tag, global_step, walltime, run, simple_value=float(_array(value).item()))

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        self._write(text_pb(f"{tag}/text_summary", [text_string]), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        values = _array(values).astype(np.float64).ravel()
        if not values.size:
            raise ValueError("The input has no element.")
        if isinstance(bins, str) and bins == "tensorflow":
            bins = np.concatenate([-_BUCKET_LIMITS[::-1], [0], _BUCKET_LIMITS])
        counts, edges = np.histogram(values, bins)
        if max_bins is not None and len(counts) > max_bins:
            starts = np.arange(0, len(counts), len(counts) // max_bins)
            counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
        first, last = np.flatnonzero(counts)[[0, -1]]
        histogram = HistogramProto(
            min=values.min(),
            max=values.max(),
            num=values.size,
            sum=values.sum(),
            sum_squares=values @ values,
            # Only right edges are stored, so an empty bucket gives the first its left edge.
            bucket_limit=edges[first : last + 2],
            bucket=[0, *counts[first : last + 1]],
        )
        self._write_value(tag, global_step, walltime, histo=histogram)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        from PIL import Image

        pixels = _pixels(_array(img_tensor), dataformats)
        Image.fromarray(pixels).save(png := io.BytesIO(), format="PNG")
        image = dict(zip(("height", "width", "colorspace"), pixels.shape), encoded_image_string=png.getvalue())
        self._write_value(tag, global_step, walltime, image=image)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        run, domains = run_name or str(time.time()), hparam_domain_discrete or {}
        values = {
            name: value.item() if isinstance(value, torch.Tensor) else value
            for name, value in hparam_dict.items()
            if value is not None
        }
        columns = [
            hparams.HParam(name, hparams.Discrete(domains[name]) if name in domains else None) for name in values
        ]
        self._write(hparams.hparams_config_pb(columns, list(map(hparams.Metric, metric_dict))), global_step, None, run)
        self._write(hparams.hparams_pb(values), global_step, None, run)
        for tag, value in metric_dict.items():
            self._write_value(tag, global_step, None, run, simple_value=float(_array(value).item()))
        self._files.pop(run).close()
