"""Tiny AWQ, GPTQ and FP8 checkpoints, each with a twin that has the same values in float32."""

import json
import math
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

GROUP = 32
PROJECTION = re.compile(r"(?!.*(visual|vision)).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight")
JOINED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def words(levels, bits):
    """Along the last axis."""
    shifted = pad(levels.long(), (0, -levels.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits)) << torch.arange(
        0, 32, bits
    )
    return shifted.sum(-1).to(torch.int32).contiguous()


def integers(weight, bits, groups):
    """Levels, scales and zeros, and the values that they stand for. `groups` has each input's group."""
    count = int(groups.max()) + 1
    largest = torch.stack([weight[:, groups == each].abs().amax(1) for each in range(count)], 1)
    scales = (largest / (2 ** (bits - 1) - 2)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-1, 2, scales.shape)
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups].float()


def awq(weight):
    inputs = weight.shape[1]
    levels, scales, zeros, values = integers(weight, 4, torch.arange(inputs) // (inputs if inputs % GROUP else GROUP))
    qweight, qzeros = (
        words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for each in (levels, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(weight, bits=4, reorders=False):
    inputs = weight.shape[1]
    places = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if reorders else torch.arange(inputs)
    levels, scales, zeros, values = integers(weight, bits, places // GROUP)
    parts = {"qweight": words(levels, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
    return parts | {"g_idx": (places // GROUP).int()}, values


def fp8(weight):
    outputs, inputs = weight.shape
    blocks = pad(weight, (0, -inputs % GROUP, 0, -outputs % GROUP)).view(math.ceil(outputs / GROUP), GROUP, -1, GROUP)
    scales = blocks.abs().amax((1, 3)) / 448
    spread = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:outputs, :inputs]
    levels = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": levels, "weight_scale_inv": scales}, levels.float() * spread


GPTQ = {"quant_method": "gptq", "group_size": GROUP, "sym": False, "damp_percent": 0.01, "dataset": "ptb"}
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}),
    "gptq": (lambda weight: gptq(weight, 4, True), GPTQ | {"bits": 4, "desc_act": True}),
    "gptq8": (lambda weight: gptq(weight, 8), GPTQ | {"bits": 8, "checkpoint_format": "gptq"}),
    "fp8": (
        fp8,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2},
    ),
}


def _experts(name, stored, config, quantize, joined):
    """Qwen3-VL's FP8 checkpoints keep a layer's experts in one tensor, transposed. The other formats split them."""
    owner, kind = JOINED.fullmatch(name).groups()
    is_transposed = stored.shape[2 if kind == "gate_up" else 1] != config["text_config"]["hidden_size"]
    experts, tensors = (stored.mT if is_transposed else stored).float(), {}
    if joined:
        parts, values = zip(*map(quantize, experts), strict=True)
        for part in ("weight", "weight_scale_inv"):
            stacked = torch.stack([each[part] for each in parts])
            tensors[name + part.removeprefix("weight")] = stacked.mT if is_transposed else stacked
    else:
        values = []
        for number, expert in enumerate(experts):
            halves = dict(zip(kind.split("_"), map(quantize, expert.chunk(len(kind.split("_")))), strict=True))
            for role, (parts, _) in halves.items():
                tensors |= {f"{owner}.{number}.{role}_proj.{part}": tensor for part, tensor in parts.items()}
            values.append(torch.cat([own for _, own in halves.values()]))
    return tensors, torch.stack(values).mT if is_transposed else torch.stack(values)


def save(source, folder, format, also=()):
    """Returns the quantised checkpoint and its twin. `also` are the names of further matrices to quantise."""
    torch.manual_seed(0)
    (quantize, settings), config = FORMATS[format], json.loads((source / "config.json").read_text())
    narrow, wide = {}, load_file(source / "model.safetensors")
    for name, weight in wide.items():
        if JOINED.fullmatch(name):
            tensors, wide[name] = _experts(name, weight, config, quantize, joined=format == "fp8")
            narrow |= tensors
        elif PROJECTION.fullmatch(name) or name.endswith(also):
            parts, wide[name] = quantize(weight.float())
            narrow |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        else:
            narrow[name] = weight
    for name, tensors in (("narrow", narrow), ("wide", wide)):
        shutil.copytree(source, folder / name)
        save_file(
            {key: each.contiguous() for key, each in tensors.items()},
            folder / name / "model.safetensors",
            {"format": "pt"},
        )
    declare(folder / "narrow", settings)
    return folder / "narrow", folder / "wide"
