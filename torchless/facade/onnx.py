"""Models ask whether they are being exported. They never are."""

from torch._refusal import refusing
from torch.compiler import is_exporting as is_in_onnx_export

export = refusing(__name__, "export", "exporting needs PyTorch's tracer; run this step under PyTorch")
