"""A model quantised with compressed-tensors in each of its usual schemes, beside the model itself."""

import argparse
import math
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForImageTextToText

from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.methods import TimedAnswer, run_stock
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models.loading import Checkpoint
from parallelvlm.options import QUESTION

SCHEMES = ("W8A16", "W4A16", "FP8_DYNAMIC")
PLAIN = "not quantised"
HEADER = ("checkpoint", "first token, s", "tokens/s", "decode", "total, s", "answers equal to stock's")


def save_quantized(checkpoint: Checkpoint, scheme_name: str, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
    """Rounds the language model's projections to the nearest level, with no calibration."""
    model, scheme = checkpoint.load_stock(dtype), preset_name_to_scheme(scheme_name, ["Linear"])
    linears = {part for part in model.get_decoder().modules() if isinstance(part, torch.nn.Linear)}
    if group := scheme.weights.group_size:  # the library wants whole groups
        group = scheme.weights.group_size = math.gcd(group, *(linear.in_features for linear in linears))
    others = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear) and part not in linears]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=others))
    for linear in linears:
        groups = linear.weight.data.unflatten(1, (-1, group or linear.in_features))
        parts: Any = linear
        parts.weight_scale.data, zeros = calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
        if not scheme.weights.symmetric:
            parts.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    checkpoint.processor.save_pretrained(folder)


def load_dequantized(folder: Path | str) -> Any:
    """Stock, in float32 and with no rounding of its activations."""
    model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False
    return model


def run(arguments: argparse.Namespace) -> Report:
    videos, tokens = harness.load_videos(arguments), arguments.max_new_tokens
    pools = {PLAIN: ModelPool(arguments.model, "cpu", "float32")}
    for scheme in SCHEMES:
        save_quantized(pools[PLAIN].checkpoint, scheme, arguments.folder / scheme)
        pools[scheme] = ModelPool(str(arguments.folder / scheme), "cpu", "float32")
    inputs = [pools[PLAIN].inputs(video, QUESTION) for video in videos]
    methods = {name: partial(lambda own, each: own(each, tokens), pool.method("none")) for name, pool in pools.items()}
    answers: dict[str, list[TimedAnswer]] = harness.take_turns(methods, inputs)

    def rate(name: str) -> float:
        return median(each.decoded / each.decode_seconds for each in answers[name])

    rows = []
    for name, own in answers.items():
        stock = pools[name].stock if name == PLAIN else load_dequantized(arguments.folder / name)
        equal = sum(
            run_stock(stock, each, tokens).token_ids == answer.token_ids
            for each, answer in zip(inputs, own, strict=True)
        )
        first, total = median(each.first_token_seconds for each in own), median(each.total_seconds for each in own)
        speed = [f"{first:.2f}", f"{rate(name):.1f}", f"{rate(name) / rate(PLAIN):.2f}x", f"{total:.1f}"]
        rows.append([name, *speed, f"{equal} of {len(own)}"])
    return Report(pools[PLAIN].device, [Table.of(HEADER, rows), "Medians over the videos, with no drafter."])
