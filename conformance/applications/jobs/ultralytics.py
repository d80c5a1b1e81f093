"""Detects with an untrained YOLO, and takes the gradient of its loss."""

import numpy as np
from ultralytics import YOLO
from ultralytics.cfg import get_cfg

import torch

yolo = YOLO("yolov8n.yaml")
yolo.model.args = get_cfg()
labels = {"batch_idx": torch.zeros(1), "cls": torch.ones(1, 1), "bboxes": torch.tensor([[0.5, 0.5, 0.6, 0.6]])}
loss = yolo.model.train()({"img": torch.rand(2, 3, 64, 64), **labels})[0]
loss.sum().backward()
found = yolo.predict(np.random.randint(255, size=(64, 64, 3), dtype=np.uint8), imgsz=64, conf=1e-5, max_det=3)
results = [loss, found[0].boxes.conf]
