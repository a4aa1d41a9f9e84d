"""Finds the build of kernels.c that this CPU can run, and mirrors its structs."""

import ctypes
import functools
import platform
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_int64, c_void_p
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch


class Matrix(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int64) for name in ("outputs", "inputs", "format", "gated", "span_shift", "range_words")),
        ("order", c_void_p),
    )


class Heads(Structure):
    _fields_ = (("data", c_void_p), ("head_stride", c_int64), ("row_stride", c_int64))


class Attention(Structure):
    _fields_ = (
        *((name, Heads) for name in ("queries", "keys", "values", "out")),
        *((name, c_int64) for name in ("rows", "heads", "key_heads", "head_size", "context", "tail")),
        *((name, c_void_p) for name in ("mask", "slots")),
        ("scale", c_float),
        ("shared", c_int64),
        *((name, Heads) for name in ("prefix_keys", "prefix_values", "carried")),
        *((name, c_int64) for name in ("unfinished", "chunks_done", "gated", "window")),
    )


class Delta(Structure):
    _fields_ = (
        ("scalars", POINTER(Matrix)),
        *((name, c_void_p) for name in ("taps", "rates", "biases", "norm")),
        *((name, c_int64) for name in ("tap_count", "key_heads", "key_size", "value_heads", "value_size")),
        ("epsilon", c_float),
    )


class DeltaJob(Structure):
    _fields_ = (
        *(("delta", POINTER(Delta)), ("scans", c_void_p), ("scan_count", c_int64)),
        *((name, c_void_p) for name in ("projected", "scalars", "out")),
    )


class Routing(Structure):
    _fields_ = (("router", POINTER(Matrix)), ("routed", c_int64), ("chosen", c_int64))


class Layer(Structure):
    _fields_ = (
        *((name, POINTER(Matrix)) for name in ("qkv", "output", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("heads", "key_heads", "head_size")),
        *((name, c_float) for name in ("epsilon", "scale")),
        *(("gated", c_int64), ("delta", POINTER(Delta)), ("routing", Routing)),
    )


class Rows(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("hidden", "cos", "sin")),
        *((name, c_int64) for name in ("turned", "rows", "requests")),
        *((name, c_void_p) for name in ("spans", "caches", "scans", "projected", "scalars", "normed")),
    )


class Convolution(Structure):
    _fields_ = (("projection", POINTER(Matrix)), ("base", c_void_p))


class BlockParts(Structure):
    _fields_ = (
        *((name, Convolution) for name in ("attention", "mlp")),
        *((name, c_int64) for name in ("taps", "group", "causal", "window", "window_from_anchor")),
    )


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, widest first. PyTorch has already asked the CPU and the OS."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ["neon"]
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    """Opens one build, or raises OSError."""
    return open_build(
        f"_{instruction_set}",
        ("check_formats", c_bool, [c_void_p, c_int64, POINTER(c_int), c_int]),
        ("packed_bytes", c_int64, [POINTER(Matrix)]),
        ("pack", c_bool, [POINTER(Matrix), c_void_p, c_int, c_int]),
        ("round", c_bool, [POINTER(Matrix), POINTER(Matrix), c_int]),
        ("linear", c_bool, [POINTER(Matrix), c_void_p, c_void_p, c_int64, c_int, c_int]),
        ("attention", c_bool, [POINTER(Attention), c_int]),
        *((name, c_bool, [POINTER(Layer), POINTER(Rows), c_int]) for name in ("decoder_layer", "write_cache")),
        ("gated_delta", c_bool, [POINTER(DeltaJob), c_int]),
        ("block_layer", c_bool, [POINTER(BlockParts), POINTER(Layer), POINTER(Rows), c_int]),
    )


def open_build(stem: str, *functions: tuple[str, Any, list[Any]]) -> ctypes.CDLL:
    """Each function is a name, a result type and argument types."""
    paths = (Path(__file__).parent / f"{stem}{suffix}" for suffix in EXTENSION_SUFFIXES)
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise OSError("they were not compiled; install GCC or Clang, then install parallelvlm again")
    library = ctypes.CDLL(str(path))
    for name, result, arguments in (("use_openmp", None, [c_void_p] * 3), *functions):
        function = getattr(library, f"pvlm_{name}")
        function.restype, function.argtypes = result, arguments
        if result is c_bool:
            function.errcheck = _check_memory

    # A lookup in a library also searches those it links, so this finds PyTorch's OpenMP, whichever it is.
    pytorch = ctypes.CDLL(torch._C.__file__)
    try:
        library.pvlm_use_openmp(pytorch.GOMP_parallel, pytorch.omp_get_thread_num, pytorch.omp_get_num_threads)
    except AttributeError:
        raise OSError("this build of PyTorch has no OpenMP threads to run them on") from None
    return library


def _check_memory(done: bool, function: object, arguments: object) -> bool:
    if not done:
        raise MemoryError("a CPU kernel could not allocate its scratch memory")
    return done
