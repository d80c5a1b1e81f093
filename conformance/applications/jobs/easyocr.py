"""Builds the recogniser as `Reader` does by default, which quantises it, and runs it."""

from easyocr.model.vgg_model import Model
from easyocr.recognition import get_recognizer

import torch

sizes = dict(input_channel=1, output_channel=32, hidden_size=16)
torch.save(torch.nn.DataParallel(Model(num_class=4, **sizes)).state_dict(), "weights.pth")
model, _ = get_recognizer("generation2", sizes, "abc", {}, {}, "weights.pth")
results = model.eval()(torch.rand(1, 1, 64, 32), None)
