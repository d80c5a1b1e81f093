"""Computes metrics of classification, regression and pictures."""

import torchmetrics as tm

import torch

kinds = (tm.Accuracy, tm.F1Score, tm.AUROC, tm.ConfusionMatrix, tm.CalibrationError)
metrics = tm.MetricCollection([kind(task="multiclass", num_classes=3) for kind in kinds])
for _ in range(2):
    metrics.update(torch.randn(16, 3).softmax(1), torch.randint(3, (16,)))
first, second = torch.rand(2, 1, 1, 16, 16)
similarity = tm.image.StructuralSimilarityIndexMeasure()(first, second)
results = [metrics.compute(), similarity, tm.SpearmanCorrCoef()(first.flatten(), second.flatten())]
