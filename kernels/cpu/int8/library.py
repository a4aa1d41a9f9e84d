"""Finds the build of int8/kernels.c that this CPU can run, and mirrors its structs."""

import ctypes
import functools
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_int64, c_void_p

import torch

from parallelvlm.kernels.cpu.library import Layer, Matrix, Rows, open_build

BITS = (4, 8)  # of a weight
# For each build of the float32 kernels, those that read its packed weights, best first, and the feature each needs.
BUILDS = {
    "avx512": {"avx512_vnni": "avx512_vnni", "avx512": "avx512_bw"},
    "avx2": {"avx_vnni": "avx_vnni", "avx2": "avx2"},
    "neon": {"neon_dot": "dot"},
}


class Int8Matrix(Structure):
    _fields_ = (("matrix", POINTER(Matrix)), ("blocks", c_void_p))


class Norm(Structure):
    _fields_ = (("gain", c_void_p), ("bias", c_void_p), ("epsilon", c_float))


class Int8Layer(Structure):
    _fields_ = (
        *((name, Int8Matrix) for name in ("qkv", "output", "up", "down")),
        *((name, Norm) for name in ("attention_norm", "mlp_norm")),
        *((name, c_int64) for name in ("heads", "head_size")),
        ("scale", c_float),
    )


class Patches(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("hidden", "cos", "sin")),
        *(("rows", c_int64), ("bounds", c_void_p), ("windows", c_int64), ("slots", c_void_p), ("keys", c_int64)),
    )


def builds(instruction_set: str) -> list[str]:
    """Those that this CPU can run beside that build of the float32 kernels, best first."""
    features = torch.cpu.get_capabilities()
    return [build for build, feature in BUILDS[instruction_set].items() if features.get(feature)]


@functools.cache
def load(build: str) -> ctypes.CDLL:
    """Opens one build, or raises OSError."""
    return open_build(
        f"int8/_{build}",
        ("encoder_layer", c_bool, [POINTER(Int8Layer), POINTER(Patches), c_int]),
        ("prefill_layer", c_bool, [POINTER(Layer), POINTER(Rows), c_int]),
        ("multiply_in_registers", c_int64, [c_int64, c_int]),
        ("int8_bytes", c_int64, [POINTER(Matrix)]),
        ("round_to_int8", c_bool, [POINTER(Matrix), POINTER(Matrix), c_int]),
        *((f"int{bits}_linear", c_bool, [POINTER(Matrix), c_void_p, c_void_p, c_int64, c_int]) for bits in BITS),
        *((f"int{bits}_layer", c_bool, [POINTER(Layer), POINTER(Rows), c_int]) for bits in BITS),
    )
