"""Picks what a language model runs on: the CPU kernels, the Triton kernels, or the PyTorch reference."""

import functools
import os
import warnings
from subprocess import CalledProcessError
from typing import Any

import torch

from parallelvlm.errors import first_line
from parallelvlm.kernels.cpu import CpuBackend
from parallelvlm.kernels.cpu.int8 import Int8Backend
from parallelvlm.options import check_choice
from parallelvlm.runtime.backends.cpu import PackedLayer, PackedStack
from parallelvlm.runtime.backends.int8_check import check as check_int8
from parallelvlm.runtime.cards import missing_headers
from parallelvlm.runtime.packing import Packer, is_plain_linear
from parallelvlm.runtime.placement import Ranks, device_of
from parallelvlm.runtime.specs import DecoderSpec
from parallelvlm.runtime.stack import TextStack
from parallelvlm.system.cores import usable_cores


def _choice() -> str:
    choice = os.environ.get("PARALLELVLM_KERNELS") or "auto"
    check_choice("PARALLELVLM_KERNELS", choice, ("auto", "pytorch", "triton", "avx2", "avx512", "neon"))
    return choice


@functools.cache
def _warn_once(kernels: str, reason: str) -> None:
    message = f"the {kernels} kernels are not available ({reason}); using PyTorch, which is several times slower"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def keep_threads_within_quota() -> None:
    """PyTorch starts a thread for each of the host's cores. Past a quota, all would be stopped most of the time."""
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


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


@functools.cache
def _warn_exact(reason: str) -> None:
    warnings.warn(f'precision="fast" changes nothing here: {reason}', stacklevel=2)


def checked_int8(exact: CpuBackend) -> Int8Backend:
    """Raises OSError if the 8-bit kernels are missing, and ArithmeticError if they compute wrongly on this CPU."""
    backend = Int8Backend(exact)
    check_int8(exact.instruction_set, backend.build)
    return backend


def _int8_backend(model: Any, spec: DecoderSpec, device: torch.device) -> Int8Backend | None:
    if device.type != "cpu":
        _warn_exact(f"its kernels are for CPUs, and the model is on {device.type}")
        return None
    if not (exact := cpu_backend(device, torch.float32)):
        _warn_exact("it needs the CPU kernels, which are not in use")
        return None
    if model.dtype == torch.float64:
        _warn_exact("the model is in float64")
        return None
    linears = (part for part in model.modules() if hasattr(part, "in_features"))
    if not (all(map(is_plain_linear, linears)) and all(PackedLayer.fits(layer, exact) for layer in spec.layers)):
        _warn_exact("some layers are another library's, adapted, hooked, offloaded or of an unusual shape")
        return None
    try:
        return checked_int8(exact)
    except (OSError, ArithmeticError) as error:
        _warn_exact(f"the 8-bit kernels are not available ({error})")
        return None


def packer_for(
    model: Any,
    spec: DecoderSpec,
    dtype: torch.dtype,
    frees_weights: bool,
    precision: str = "exact",
    bits: int | None = None,
) -> Packer | None:
    """None where the CPU kernels do not serve. With the 8-bit ones they serve a 16-bit model too, in float32."""
    keep_threads_within_quota()
    device = device_of(spec.embedding)
    int8 = _int8_backend(model, spec, device) if precision == "fast" else None
    backend = int8.exact if int8 else cpu_backend(device, dtype)
    return Packer(backend, model, frees_weights, int8, bits) if backend else None


def _triton_works(stack: TextStack) -> bool:
    try:
        from parallelvlm.runtime.backends.triton import TritonLayer
        from parallelvlm.runtime.backends.triton_check import Shape, check

        if not all(TritonLayer.fits(layer.spec) for layer in stack.layers):
            raise ValueError("some layers are offloaded, hooked or of an unusual shape")
        for device in {layer.device for layer in stack.layers}:
            check(Shape.of(stack), device, stack.dtype)
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own
        cause = missing_headers() if isinstance(error, CalledProcessError) else None
        _warn_once("Triton", cause or first_line(error))
        return False
    return True


def text_stack(spec: DecoderSpec, packer: Packer | None, ranks: Ranks | None = None) -> TextStack:
    if packer:
        return PackedStack(spec, packer)
    stack, choice = TextStack(spec), _choice()
    wanted = choice == "triton" or (choice != "pytorch" and all(layer.device.type == "cuda" for layer in stack.layers))
    if not (wanted and (ranks or Ranks()).all(_triton_works(stack))):  # it pads rows, so all ranks or none
        return stack
    from parallelvlm.runtime.backends.triton import TritonStack

    return TritonStack(spec)
