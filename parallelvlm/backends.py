"""Picks what a language model runs on: the CPU kernels, the Triton kernels, or the PyTorch reference."""

import functools
import os
import warnings
from typing import Any

import torch

from parallelvlm.errors import first_line
from parallelvlm.kernels.cpu import CpuBackend
from parallelvlm.options import check_choice
from parallelvlm.packing import Packer
from parallelvlm.placement import Ranks
from parallelvlm.stack import TextStack


def _choice() -> str:
    choice = os.environ.get("PARALLELVLM_KERNELS") or "auto"
    check_choice("PARALLELVLM_KERNELS", choice, ("auto", "pytorch", "triton", "avx2", "avx512", "neon"))
    return choice


@functools.cache
def _warn_once(kernels: str, reason: str) -> None:
    message = f"the {kernels} kernels are not available ({reason}); using PyTorch, which is several times slower"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def cpu_backend(device: torch.device, dtype: torch.dtype) -> CpuBackend | None:
    """The CPU kernels for one model, or None where they do not serve."""
    choice = _choice()
    if device.type != "cpu" or dtype != torch.float32 or choice in ("pytorch", "triton"):
        return None
    try:
        return CpuBackend(None if choice == "auto" else choice)
    except OSError as error:
        _warn_once("CPU", str(error))
        return None


def _triton_works(decoder: Any, stack: TextStack) -> bool:
    try:
        from parallelvlm.triton_check import Shape, check
        from parallelvlm.triton_stack import TritonLayer

        if not all(map(TritonLayer.fits, decoder.layers)):
            raise ValueError("some layers are offloaded, hooked or of an unusual shape")
        for device in {layer.device for layer in stack.layers}:
            check(Shape.of(decoder, stack.layers[0].key_heads), device, stack.dtype)
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own
        _warn_once("Triton", first_line(error))
        return False
    return True


def text_stack(decoder: Any, head: Any, axes: int, packer: Packer | None, ranks: Ranks | None = None) -> TextStack:
    stack, choice = TextStack(decoder, head, axes, packer), _choice()
    wanted = choice == "triton" or (choice != "pytorch" and all(layer.device.type == "cuda" for layer in stack.layers))
    if not (wanted and (ranks or Ranks()).all(_triton_works(decoder, stack))):  # it pads rows, so all ranks or none
        return stack
    from parallelvlm.triton_stack import TritonStack

    return TritonStack(decoder, head, axes)
