"""torchvision runs unmodified on the operators that torchless serves for it."""

import pytest
from releases import since
from torchvision import ops
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.transforms import v2

import torch
from torch import nn

# Inside, across the edges, outside, narrower than a pixel, and on half pixels.
REGIONS = [[0, 2, 3, 14, 11], [1, -5, -3, 25, 19], [0, 40, 40, 50, 50], [1, 6.2, 4, 6.9, 9], [1, 1, 3, 9, 13]]
POOLS = {
    "align": lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.5),
    "align_sampled": lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.5, 2, aligned=True),
    "pool": lambda x, rois: ops.roi_pool(x, rois, (2, 3), 0.5),
    "sensitive_align": lambda x, rois: ops.ps_roi_align(x, rois, (2, 3), 0.5),
    "sensitive_pool": lambda x, rois: ops.ps_roi_pool(x, rois, (2, 3), 0.5),
}


def with_gradients(result, *inputs):
    return [result, torch.autograd.grad(result, inputs, torch.randn(result.shape).to(result.device))]


def boxes(count):
    corners = torch.randint(40, (count, 2))
    return torch.cat([corners, corners + torch.randint(12, (count, 2))], 1).float()


@pytest.mark.parametrize("name", POOLS)
def test_pooling_regions(name, device, expect):
    x, rois = torch.randn(2, 18, 7, 9).to(device).requires_grad_(), torch.tensor(REGIONS, device=device)
    expect(with_gradients(POOLS[name](x, rois), x))
    expect(with_gradients(POOLS[name](x, rois[:0]), x))
    expect.raises(lambda: POOLS[name](x, rois.double()))


def test_regions_cannot_reach_outside_the_picture():
    x = torch.ones(1, 6, 4, 4)
    for pool in POOLS.values():
        assert pool(x, torch.tensor([[0, torch.nan, -torch.inf, 3, 3]])).shape[0] == 1
        with pytest.raises(IndexError):
            pool(x, torch.tensor([[1.0, 0, 0, 2, 2]]))


def test_suppression(device, expect):
    many, scores = boxes(700).to(device), torch.randint(50, (700,)).float().to(device)  # with ties of both
    expect([ops.nms(many, scores, threshold) for threshold in (0.0, 0.4, 0.5)])
    expect([ops.nms(many[:0], scores[:0], 0.5), ops.nms(many[:1], scores[:1], 0.5)])
    expect.raises(lambda: ops.nms(many, scores[1:], 0.5))


@since(17)
def test_the_packages_own_autocast_and_meta_rules_apply(expect):
    x, rois = torch.randn(2, 18, 7, 9).bfloat16(), torch.tensor(REGIONS)
    with torch.autocast("cpu"):
        expect(
            [
                POOLS["align"](x, rois),
                ops.nms(boxes(9), torch.rand(9).bfloat16(), 0.1),
                torch.is_autocast_enabled("cpu"),
            ]
        )
    expect(POOLS["pool"](x.float().to("meta"), rois.to("meta")))
    expect.raises(lambda: ops.nms(rois[:, 1:].to("meta"), rois[:, 0].to("meta"), 0.5))


@since(27)
def test_rotated_boxes(device, expect):
    turned = torch.cat([torch.rand(6, 2) * 4, torch.rand(6, 2) * 5 + 1, torch.randn(6, 1) * 90], 1)
    square = torch.tensor([[2.0, 2, 2, 2, 0], [2, 2, 2, 2, 90], [4, 2, 2, 2, 0], [3, 2, 2, 2, 0], [2, 2, 0, 2, 0]])
    both = torch.cat([turned, square]).to(device)
    expect(ops.box_iou(both, both[1:], fmt="cxcywhr"))


@pytest.mark.parametrize("moved", [0, 2])  # layers start with no offsets, where the gradient has a kink
def test_deformable_convolution(moved, device, expect):
    shapes = (2, 6, 5, 6), (2, 36, 3, 4), (4, 3, 3, 2), (4,), (2, 18, 3, 4)
    x, offset, weight, bias, mask = inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    result = ops.deform_conv2d(
        x, offset * 1 + (moved - 1) * offset.detach(), weight, bias, (2, 1), (1, 0), (1, 2), mask
    )
    expect(with_gradients(result, *inputs), atol=3e-5, rtol=1e-5)
    expect.raises(lambda: ops.deform_conv2d(x, offset, weight))


@since(17)
def test_transforms_and_feature_extraction(expect):
    picture = torch.randint(256, (3, 20, 24), dtype=torch.uint8)
    steps = [v2.ToImage(), v2.Resize(9), v2.Resize(13, v2.InterpolationMode.BICUBIC), v2.RandomCrop(8)]
    expect(small := v2.Compose(steps)(picture).as_subclass(torch.Tensor))
    model = nn.Sequential(ops.Conv2dNormActivation(3, 2), ops.StochasticDepth(0.5, "row"), nn.Flatten()).eval()
    expect(create_feature_extractor(model, ["0", "2"])(small[None] / 255))


def test_other_binaries_are_refused_with_the_error_that_packages_catch():
    with pytest.raises(OSError, match="compiled against PyTorch"):
        torch.ops.load_library("/site-packages/other/_C.so")
