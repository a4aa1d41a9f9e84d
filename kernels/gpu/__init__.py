"""Triton kernels. `parallelvlm.runtime.ops` has the PyTorch reference of each, under the same name."""

from parallelvlm.kernels.gpu.attention import attention, fits_head
from parallelvlm.kernels.gpu.compact import keep_path
from parallelvlm.kernels.gpu.launch import on_tensor_cores
from parallelvlm.kernels.gpu.linear import MAX_LINEAR_ROWS, gated_linear, linear
from parallelvlm.kernels.gpu.norm import add_rms_norm
from parallelvlm.kernels.gpu.rope import rope_and_cache
from parallelvlm.kernels.gpu.swiglu import swiglu
from parallelvlm.kernels.gpu.uv import uv_scores

__all__ = [
    "MAX_LINEAR_ROWS",
    "add_rms_norm",
    "attention",
    "fits_head",
    "gated_linear",
    "keep_path",
    "linear",
    "on_tensor_cores",
    "rope_and_cache",
    "swiglu",
    "uv_scores",
]
