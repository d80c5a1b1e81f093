"""Numbers, images and hyperparameters as TensorBoard's messages."""

import io
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.util.tensor_util import make_tensor_proto

import torch
from torchless.closeness import to_array

_GRID_COLUMNS = 8
_BUCKET_LIMITS = 1e-12 * 1.1 ** np.arange(774)  # TensorFlow's, up to 1e20


def _array(value: Any) -> np.ndarray:
    return to_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)


def _summary(tag: str, **content: Any) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, **content)])


def scalar(name: str, tensor: Any, new_style: bool = False, double_precision: bool = False) -> Summary:
    number = float(_array(tensor).item())
    if not new_style:
        return _summary(name, simple_value=number)
    typed = np.float64(number) if double_precision else np.float32(number)
    return _summary(name, tensor=make_tensor_proto(typed), metadata={"plugin_data": {"plugin_name": "scalars"}})


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Summary:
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
    totals = {"min": values.min(), "max": values.max(), "sum": values.sum(), "sum_squares": values @ values}
    # Only right edges are stored, so an empty bucket gives the first its left edge.
    buckets = {"bucket_limit": edges[first : last + 2], "bucket": [0, *counts[first : last + 1]]}
    return _summary(name, histo=HistogramProto(num=values.size, **totals, **buckets))


def image(tag: str, tensor: Any, dataformats: str = "NCHW") -> Summary:
    from PIL import Image

    pixels = _pixels(_array(tensor), dataformats.upper())
    Image.fromarray(pixels).save(png := io.BytesIO(), format="PNG")
    sizes = dict(zip(("height", "width", "colorspace"), pixels.shape))
    return _summary(tag, image=sizes | {"encoded_image_string": png.getvalue()})


def _pixels(images: np.ndarray, axes: str) -> np.ndarray:
    """One 8-bit picture with its channels last. A batch becomes a grid."""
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


def hparams(
    hparam_dict: dict[str, Any], metric_dict: dict[str, Any], hparam_domain_discrete: dict[str, list[Any]] | None = None
) -> tuple[Summary, Summary, Summary]:
    """The table's columns, one run's values, and the mark of that run's end."""
    given = {name: value for name, value in hparam_dict.items() if value is not None}
    values = {name: value.item() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    domains = {name: summary_v2.Discrete(choices) for name, choices in (hparam_domain_discrete or {}).items()}
    columns = [summary_v2.HParam(name, domains.get(name)) for name in values]
    ended = plugin_data_pb2.HParamsPluginData(session_end_info={"status": api_pb2.STATUS_SUCCESS})
    return (
        summary_v2.hparams_config_pb(columns, [summary_v2.Metric(name) for name in metric_dict]),
        summary_v2.hparams_pb(values),
        _summary(metadata.SESSION_END_INFO_TAG, metadata=metadata.create_summary_metadata(ended)),
    )
