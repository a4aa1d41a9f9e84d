"""Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it still runs.

A decode pass is about 250 kernels of a few microseconds each, so the gaps between them add up.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def on_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `tl.dot` runs on them. Before Ampere, Triton uses plain arithmetic, and large tiles would spill."""
    return dtype.itemsize == 2 and not (0, 0) < capability(device) < (8, 0)


def dependent_launch(device: torch.device) -> dict[str, bool]:
    """The launch options of a kernel that begins with `wait_for_inputs(DEPENDENT)`."""
    return dict.fromkeys(("DEPENDENT", "launch_pdl"), capability(device) >= (9, 0))


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr) -> None:
    """It must come before any load or store. It also lets the next kernel be set up."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
