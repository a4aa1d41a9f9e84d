"""What a caller may change in a model between calls: its adapters. Any other change of its weights is refused."""

import sys
from collections.abc import Hashable
from typing import Any

from torch import nn

from parallelvlm.errors import ParallelVLMError
from parallelvlm.runtime.weights import Stamp, stamps


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that have an adapter, by name."""
    modules = model.named_modules()
    return {name: part for name, part in modules if type(part).__module__.startswith("peft.") and _can_switch(part)}


def _can_switch(module: nn.Module) -> bool:
    return hasattr(type(module), "active_adapters")


def _setting(layer: Any) -> Hashable:
    scaling = getattr(layer, "scaling", {})
    return tuple(layer.active_adapters), layer.disable_adapters, tuple(scaling.items())


def _quantised_layers(model: nn.Module) -> list[str]:
    """Their names. Such a layer may rearrange its own weights the first time that it runs."""
    modules = model.named_modules() if getattr(model, "is_quantized", False) else ()
    return [name for name, part in modules if hasattr(part, "in_features") and type(part) is not nn.Linear]


def _refusal(change: str) -> ParallelVLMError:
    return ParallelVLMError(f"{change} after this decoder was made; make a new VideoSpecDecoder")


class Adapters:
    """Adapted and quantised layers run as themselves, so a change to one only outdates what has been cached.

    The other weights have been copied into packed matrices and the 4-bit copy, or CUDA graphs hold their addresses.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._layers = model, adapted_layers(model)
        self._live_layers = {*self._layers, *_quantised_layers(model)}
        _, self._copied = self._stamps()

    def _is_live(self, name: str) -> bool:
        while name and name not in self._live_layers:
            name = name.rpartition(".")[0]
        return bool(name)

    def _stamps(self) -> tuple[dict[str, Stamp], dict[str, Stamp]]:
        """The stamps of the layers that run as themselves, and those of all other weights."""
        copied = stamps(self._model)
        live = {name: copied.pop(name) for name in list(copied) if self._is_live(name)}
        return live, copied

    def state(self) -> Hashable:
        """Equal for as long as the model computes the same. Raises if the decoder cannot follow a change."""
        layers = adapted_layers(self._model) if "peft" in sys.modules else {}
        for name in layers | self._layers:
            if layers.get(name) is not self._layers.get(name):
                raise _refusal(f"an adapter on {name} was added or removed")
        live, copied = self._stamps()
        for name in copied | self._copied:
            if copied.get(name) != self._copied.get(name):
                raise _refusal(f"the model's {name} was changed")
        # It becomes part of each prefix's key, and a frozen set works out its hash only once.
        return tuple(map(_setting, layers.values())), frozenset(live.items())
