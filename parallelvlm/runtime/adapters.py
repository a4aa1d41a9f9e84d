"""peft's layers in a caller's model. They run as themselves, and the caller may switch adapters between calls."""

import sys
from collections.abc import Hashable
from typing import Any

from torch import nn

from parallelvlm.errors import ParallelVLMError


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """By name."""
    modules = model.named_modules()
    return {name: part for name, part in modules if type(part).__module__.startswith("peft.") and _can_switch(part)}


def _can_switch(module: nn.Module) -> bool:
    return hasattr(type(module), "active_adapters")


def _setting(layer: Any) -> Hashable:
    """Training changes a weight's version, and loading one its address."""
    weights = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in layer.parameters()]
    scaling = getattr(layer, "scaling", {})
    return tuple(layer.active_adapters), layer.disable_adapters, tuple(scaling.items()), *weights


class Adapters:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._layers = model, adapted_layers(model)

    def state(self) -> Hashable:
        """Equal for as long as the model computes the same. Raises if other layers are adapted than at first."""
        now = adapted_layers(self._model) if "peft" in sys.modules else {}
        if changed := [name for name in now | self._layers if now.get(name) is not self._layers.get(name)]:
            problem = f"an adapter on {changed[0]} was added or removed after this decoder was made"
            raise ParallelVLMError(f"{problem}; make a new VideoSpecDecoder")  # kernels read weights of their own
        return tuple(map(_setting, now.values()))
