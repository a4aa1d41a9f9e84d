"""The multi-token prediction layer in Qwen3.5's checkpoints, whose tensors transformers leaves out as it loads them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from parallelvlm.drafting.eagle.model import EagleModel
from parallelvlm.drafting.eagle.network import Network, Norm, Weights
from parallelvlm.errors import OptionError, first_line
from parallelvlm.models import Vlm
from parallelvlm.models.loading import Checkpoint
from parallelvlm.models.quantized.formats import LackingKernels, format_of
from parallelvlm.models.quantized.matrices import StoredMatrices
from parallelvlm.runtime.placement import whole_weight

EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")


class MtpNetwork(Network):
    """`fc` joins the token and the state, and a layer of the target's own kind follows."""

    embeds_pictures = True

    def __init__(self, target: Vlm, weights: Weights) -> None:
        super().__init__()
        stack, family = target.stack, target.family
        self.config, self.rotary, self.axes = stack.spec.module.config, stack.spec.rotary, stack.spec.axes
        self.taps = [len(stack.layers) - 1]
        width, final = stack.width, family.norm(stack.spec.norm)
        norming = (final.epsilon, final.offset)
        self.target_norm = Norm([whole_weight(final.module).cpu()], *norming)
        self.pair_norm = weights.norm(["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"], width, *norming)
        self.fc = weights.linear("mtp.fc", width, 2 * width)
        self.norm = weights.norm(["mtp.norm"], width, *norming)

        attending = next(index for index, layer in enumerate(stack.layers) if layer.attention)
        with torch.device("meta"):
            self.decoder_layer = type(stack.spec.layers[attending].module)(self.config, attending)
        weights.fill(self.decoder_layer, "mtp.layers.0")
        weights.check_all_taken()
        self.layer = family.layer(self.decoder_layer)

    def from_target(self, states: Tensor) -> Tensor:
        return torch.as_tensor(self.target_norm(states))

    def before_layer(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.fc(self.pair_norm(torch.cat([embeddings, hidden], 1)))
        return residual, self.layer.mixer_norm.module(residual)

    def after_layer(self, output: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(output)
        return normed, normed


def _weight_files(target: Checkpoint) -> list[str]:
    """Those that are on this machine. A model that the caller loaded may have none."""
    repository = target.repository
    try:
        return replace(repository, hub=replace(repository.hub, local_files_only=True)).safetensors_files()
    except (OSError, ValueError):
        return []


def _read(paths: list[str], quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    """In a format that has no kernels, the layer can serve only if it was left unquantised."""
    format = None
    with suppress(LackingKernels):
        format = format_of(quantization)
    with ExitStack() as closing:
        return StoredMatrices(paths, format, closing).dequantized("mtp.", torch.bfloat16)


def _with_joined_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some checkpoints have three matrices for each expert, where transformers has two tensors for all."""
    joined, layers = {}, defaultdict[str, dict[tuple[int, str], Tensor]](dict)
    for name, tensor in tensors.items():
        if match := EXPERT.fullmatch(name):
            layers[match["experts"]][int(match["index"]), match["part"]] = tensor
        else:
            joined[name] = tensor
    for name, matrices in layers.items():
        experts = range(len(matrices) // 3)
        pairs = [matrices[expert, part] for expert in experts for part in ("gate", "up")]
        joined[f"{name}.gate_up_proj"] = torch.cat(pairs).unflatten(0, (len(experts), -1))
        joined[f"{name}.down_proj"] = torch.stack([matrices[expert, "down"] for expert in experts])
    return joined


def load_mtp(checkpoint: Checkpoint, target: Vlm, required: bool) -> EagleModel | None:
    """Unless it is `required`, a model that lacks the layer does without, and one whose layer is damaged warns."""
    name, paths = checkpoint.name or "this model", _weight_files(checkpoint)
    try:
        tensors = _with_joined_experts(_read(paths, checkpoint.quantization))
        network = MtpNetwork(target, Weights(tensors)) if tensors else None
    except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
        reason = "an expert lacks a matrix" if isinstance(error, KeyError) else first_line(error)
        problem = f"the MTP layer of {name} cannot be loaded: {reason}"
        if required:
            raise OptionError(f"{problem}; choose another drafter") from error
        warnings.warn(f"{problem}; going on without it", stacklevel=1)
        return None
    if required and not paths:
        problem = f"the drafter mtp is read from the safetensors files of {name}, which are not at hand"
        raise OptionError(f"{problem}; load the model with VideoSpecDecoder.from_pretrained")
    if required and not network:
        problem = f"{name} has no MTP layer (tensors named mtp.*), which transformers leaves out when it saves a model"
        raise OptionError(f"{problem}; choose another drafter")
    return EagleModel(network, target.stack) if network else None
