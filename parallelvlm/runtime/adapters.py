"""peft's layers in a caller's model. They run as themselves, and the caller may switch adapters between calls."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from parallelvlm.errors import ParallelVLMError

FROZEN = {"base_layer", "original_module"}  # where peft keeps the module that it adapts


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """By name."""
    modules = model.named_modules()
    return {name: part for name, part in modules if type(part).__module__.startswith("peft.") and _can_switch(part)}


def _can_switch(module: nn.Module) -> bool:
    return hasattr(type(module), "active_adapters")


def _setting(layer: Any) -> Hashable:
    scaling = getattr(layer, "scaling", {})
    return tuple(layer.active_adapters), layer.disable_adapters, tuple(scaling.items())


def _fingerprint(layers: Iterable[nn.Module]) -> Hashable:
    """Of the adapters' own weights. peft swaps those in place, which leaves no trace but their values."""
    named = (pair for layer in layers for pair in layer.named_parameters())
    own = [weight for name, weight in named if not (weight.is_meta or FROZEN & set(name.split(".")))]
    sums = [weight.detach().flatten().view(torch.int16).sum().to(own[0].device) for weight in own]
    return tuple(torch.stack(sums).tolist()) if own else ()


class Adapters:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._layers = model, adapted_layers(model)

    def state(self) -> Hashable:
        """Equal for as long as the model computes the same. Raises if other layers are adapted than at first."""
        now = adapted_layers(self._model) if "peft" in sys.modules else {}
        if changed := [name for name in now | self._layers if now.get(name) is not self._layers.get(name)]:
            problem = f"an adapter on {changed[0]} was added or removed after this decoder was made"
            raise ParallelVLMError(f"{problem}; make a new VideoSpecDecoder")  # kernels read weights of their own
        return tuple(map(_setting, now.values())), _fingerprint(now.values())
