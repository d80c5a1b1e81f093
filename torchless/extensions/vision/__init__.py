"""torchvision's operators. The package itself adds their `meta` rules, and from 0.27 on all the others."""

from torchless.extensions.serving import refused, release_of, serve
from torchless.extensions.vision import boxes, deform_conv, roi, rules

_REGIONS = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_MAPPED = _REGIONS.replace("rois,", "rois, Tensor channel_mapping,")
_SIZES = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
_DEFORM = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
    "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
    "bool use_mask"
)
_QUANTISED = "float input_scale, int input_zero_point, float rois_scale, int rois_zero_point"
_no_quantised = refused("torchless has no quantised tensors. Pass floating point values.")

serve(
    "torchvision",
    {
        "_cuda_version() -> int": lambda: -1,  # as a build without CUDA says
        "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor": boxes.nms,
        "box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor": boxes.rotated_iou,
        f"roi_align(Tensor input, {_REGIONS}, int sampling_ratio, bool aligned) -> Tensor": roi.align,
        f"_roi_align_backward(Tensor grad, {_REGIONS}, {_SIZES}, int sampling_ratio, bool aligned) -> Tensor": (
            roi.align_backward
        ),
        f"roi_pool(Tensor input, {_REGIONS}) -> (Tensor, Tensor)": roi.pool,
        f"_roi_pool_backward(Tensor grad, {_MAPPED.replace('channel_mapping', 'argmax')}, {_SIZES}) -> Tensor": (
            roi.pool_backward
        ),
        f"ps_roi_align(Tensor input, {_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)": roi.sensitive_align,
        f"_ps_roi_align_backward(Tensor grad, {_MAPPED}, int sampling_ratio, {_SIZES}) -> Tensor": (
            roi.sensitive_align_backward
        ),
        f"ps_roi_pool(Tensor input, {_REGIONS}) -> (Tensor, Tensor)": roi.sensitive_pool,
        f"_ps_roi_pool_backward(Tensor grad, {_MAPPED}, {_SIZES}) -> Tensor": roi.sensitive_pool_backward,
        f"deform_conv2d({_DEFORM}) -> Tensor": deform_conv.forward,
        f"_deform_conv2d_backward(Tensor grad, {_DEFORM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)": (
            deform_conv.backward
        ),
        "qnms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor": _no_quantised,
        f"qroi_align(Tensor input, {_REGIONS.replace('rois,', f'rois, {_QUANTISED},')}, int sampling_ratio, "
        "bool aligned) -> Tensor": _no_quantised,
    },
)
if release_of("torchvision") < (0, 27):
    rules.register()
