"""TensorBoard's own reader gets back what `SummaryWriter` was given."""

import io

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import torch
from torch.utils.tensorboard import SummaryWriter


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def test_numbers_and_text(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", torch.tensor([0.5], requires_grad=True), 3)
        writer.add_scalars("by/split", {"train": 2}, 4)
        writer.add_text("note", "café")
        writer.add_histogram("weights", torch.tensor([1.0, 1.0, 3.5]), bins=[-1, 0, 1, 2, 3, 4, 5])
        writer.add_hparams({"lr": 0.25, "name": "a", "unset": None}, {"score": 7}, run_name="trial")

    events = read(tmp_path)
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(3, 0.5)]
    assert read(tmp_path / "by_split_train").Scalars("by/split")[0].value == 2
    assert events.Tensors("note/text_summary")[0].tensor_proto.string_val == ["café".encode()]
    histogram = events.Histograms("weights")[0].histogram_value
    assert (histogram.sum, histogram.bucket_limit, histogram.bucket) == (5.5, [1, 2, 3, 4], [0, 2, 0, 1])
    trial = read(tmp_path / "trial")
    start = parse_session_start_info_plugin_data(trial.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert (start.hparams["lr"].number_value, trial.Scalars("score")[0].value) == (0.25, 7)


def test_a_batch_of_images_becomes_a_grid(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_images("grey", torch.arange(1, 10, dtype=torch.uint8).view(9, 1, 1, 1))
        writer.add_image("colour", np.array([[[0.0, 0.5, 2.0]]]), dataformats="HWC")

    pngs = (read(tmp_path).Images(tag)[0].encoded_image_string for tag in ("grey", "colour"))
    grey, colour = (np.array(Image.open(io.BytesIO(png))) for png in pngs)
    assert grey[..., 2].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 0, 0, 0, 0, 0, 0, 0]]
    assert colour.tolist() == [[[0, 127, 255]]]
