"""Each format's tensors for one matrix, as a `QuantizedWeight`."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig

from parallelvlm.errors import ParallelVLMError
from parallelvlm.kernels.quantized import Kind, QuantizedWeight, pack_nibbles, unpack_nibbles

Parts = Mapping[str, Tensor]  # by the last part of their names, such as qweight
Settings = Mapping[str, Any]  # a quantization_config
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs stands
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class LackingKernels(ParallelVLMError):
    """The model has to run on its format's own library. The message completes "there are no kernels for"."""


class Format(NamedTuple):
    bits: int  # the most that a matrix has
    read: Callable[[Parts], QuantizedWeight]


def _fields(words: Tensor, bits: int) -> Tensor:
    """uint8, from int32 words along the last axis, each with its lowest field first."""
    packed = words.contiguous().view(torch.uint8)
    return unpack_nibbles(packed) if bits == 4 else packed


def _integers(
    levels: Tensor, bits: int, group: int, scales: Tensor, zeros: Tensor, groups: Tensor | None
) -> QuantizedWeight:
    """`levels` is [outputs, inputs]. If `groups` has each input's group, the columns are sorted by that."""
    inputs, order = levels.shape[1], None
    if groups is not None and not torch.equal(groups.long(), in_turn := torch.arange(inputs) // group):
        in_order, order = groups.long().sort(stable=True)
        if not torch.equal(in_order, in_turn):
            raise ValueError(f"its g_idx does not make groups of {group} inputs")
        levels, order = levels[:, order], order.int()
    kind: Kind = "int4" if bits == 4 else "int8"
    return QuantizedWeight(kind, inputs, group, pack_nibbles(levels) if bits == 4 else levels, scales, zeros, order)


def _read_awq(parts: Parts) -> QuantizedWeight:
    """Its tensors are [inputs or groups, outputs], with eight outputs to a word."""
    levels, zeros = (
        _fields(parts[name], 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T for name in ("qweight", "qzeros")
    )
    return _integers(levels, 4, levels.shape[1] // zeros.shape[1], parts["scales"].T, zeros, None)


def _read_gptq(config: GPTQConfig, parts: Parts) -> QuantizedWeight:
    """A word of `qweight` has several inputs, and one of `qzeros` several outputs. A layer may have its own bits."""
    scales, zeros, groups = parts["scales"].T, parts["qzeros"], parts.get("g_idx")
    bits = config.bits if groups is None else 32 * len(parts["qweight"]) // len(groups)
    if config.format == "gptq":  # the first version stores each zero less one
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    levels = _fields(parts["qweight"].T, bits)
    group = config.group_size if groups is None else int((groups == 0).sum())
    return _integers(
        levels, bits, group if group > 0 else levels.shape[1], scales, _fields(zeros, bits).T[: len(scales)], groups
    )


def _block_length(size: int, count: int, lengths: Collection[int]) -> int:
    """The length of each of `count` blocks along an axis.

    The last may be ragged, so it takes the config's `lengths`.
    """
    for length in (size, 1, *lengths):
        if math.ceil(size / length) == count:
            return length
    raise ValueError(f"{count} scales do not fit {size} weights, in any of the config's block sizes")


def _read_blocks(lengths: Collection[int], parts: Parts) -> QuantizedWeight:
    """Scales are for a matrix, a row, a group in a row or a block. compressed-tensors' integers are signed."""
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    is_packed = "weight_packed" in parts
    outputs, inputs = parts["weight_shape"].tolist() if is_packed else parts["weight"].shape
    height, group = (_block_length(*sizes, lengths) for sizes in zip((outputs, inputs), scales.shape, strict=True))
    blocks = torch.arange(outputs) // height
    if not is_packed and parts["weight"].dtype == torch.float8_e4m3fn:
        return QuantizedWeight("fp8", inputs, group, parts["weight"].view(torch.uint8), scales[blocks])
    if not is_packed and parts["weight"].dtype != torch.int8:
        raise ValueError(f"its weights are in {parts['weight'].dtype}")

    bits = 4 if is_packed and parts["weight_packed"].shape[1] == math.ceil(inputs / 8) else 8
    levels = _fields(parts["weight_packed"], bits)[:, :inputs] if is_packed else parts["weight"].view(torch.uint8) ^ 128
    zeros = parts.get("weight_zero_point", torch.zeros_like(scales, dtype=torch.int8))
    if zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[: len(scales)]
    else:
        zeros = (zeros.int() + 2 ** (bits - 1)).byte().view_as(scales)
    return _integers(levels, bits, group, scales[blocks], zeros[blocks], parts.get("weight_g_idx"))


def _awq(settings: Settings) -> Format:
    config = AwqConfig.from_dict(dict(settings))
    if (config.bits, config.format) != (4, "gemm"):
        raise LackingKernels("AWQ other than its usual kind, which is GEMM in 4 bits")
    return Format(4, _read_awq)


def _gptq(settings: Settings) -> Format:
    described = ("bits", "group_size", "format", "checkpoint_format")  # the rest is about calibration
    config = GPTQConfig(**{name: settings[name] for name in described if name in settings})
    widths = {config.bits, *(own.get("bits", config.bits) for own in (settings.get("dynamic") or {}).values())}
    if config.format not in ("gptq", "gptq_v2") or settings.get("pack_dtype", "int32") != "int32" or widths - {4, 8}:
        raise LackingKernels(f"GPTQ in the format {config.format} with {min(widths)} bits")
    if settings.get("adapter") or settings.get("rotation"):
        raise LackingKernels("GPTQ with an adapter or a rotation of its own")
    return Format(config.bits, partial(_read_gptq, config))


def _fp8(settings: Settings) -> Format:
    config = FineGrainedFP8Config.from_dict(dict(settings))
    if getattr(config, "scale_fmt", "float") != "float" or getattr(config, "expert_dtype", "fp8") != "fp8":
        raise LackingKernels("FP8 with 8-bit scales or 4-bit experts")
    return Format(8, partial(_read_blocks, config.weight_block_size or ()))


def _compressed_tensors(settings: Settings) -> Format:
    from compressed_tensors.quantization import QuantizationArgs  # it is slow to import

    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise LackingKernels("compressed-tensors with transforms or sparsity")
    widths, lengths = set[int](), set[int]()
    for scheme in (settings.get("config_groups") or {}).values():
        if not scheme.get("weights"):
            continue
        # The library no longer reads actorder="group", for which the checkpoint has a weight_g_idx.
        weights = QuantizationArgs.model_validate({**scheme["weights"], "actorder": None})
        name = scheme.get("format") or settings.get("format")
        if name not in COMPRESSED_FORMATS or (weights.type, weights.num_bits) not in (
            ("int", 4),
            ("int", 8),
            ("float", 8),
        ):
            raise LackingKernels(f"compressed-tensors in the format {name} with {weights.num_bits} bits")
        widths.add(weights.num_bits)
        lengths.update(weights.block_structure or [weights.group_size or -1])
    return Format(max(widths, default=8), partial(_read_blocks, lengths - {-1}))


FORMATS = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}


def format_of(settings: Settings) -> Format:
    """Raises LackingKernels. What the settings say about activations and the KV cache is not used."""
    if (method := settings.get("quant_method", "bitsandbytes")) not in FORMATS:
        raise LackingKernels(str(method))
    return FORMATS[method](settings)
