"""Puts `QuantizedLinear` and `QuantizedExperts` into a model as transformers loads it, and then fills them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from parallelvlm.kernels.quantized import QuantizedWeight
from parallelvlm.models.families import Family
from parallelvlm.models.quantized.formats import LackingKernels
from parallelvlm.models.quantized.matrices import StoredMatrices
from parallelvlm.models.renaming import current_names
from parallelvlm.runtime.quantized import (
    SENSITIVE_BITS,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedMatrix,
    is_edge,
    rounded,
)
from parallelvlm.runtime.specs import DecoderSpec, Experts, GatedDelta

METHOD = "parallelvlm"
EXPERT = re.compile(r"(?<=\.experts)\.(\d+\.)?(gate|up|gate_up|down)_proj$")
CACHE_SCALES = r"\.[qkv]_(scale|zero_point)$"  # for an engine that quantises its KV cache
Weight = Tensor | QuantizedWeight


class ReplacingConfig(QuantizationConfigMixin):
    """A `quantization_config` that has transformers call `replace` on the model, before any weight is read."""

    def __init__(self, replace: Callable[[Any], None]) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.replace = lambda model: replace(model)  # a config is deep-copied, and a function is not

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, *_: object, **__: object) -> bool:
        return False

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise LackingKernels("quantised layers that are offloaded")

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        self.quantization_config.replace(model)  # type: ignore[attr-defined]


def _bits_to_round(decoder: DecoderSpec, bits: int) -> Iterator[tuple[nn.Module, int]]:
    """Each layer with the bits that the CPU kernels would round it to. The head is left out."""
    for index, layer in enumerate(decoder.layers):
        mixer, mlp = layer.mixer, layer.mlp
        linears = [mixer.qkv, mixer.gate, mixer.output] if isinstance(mixer, GatedDelta) else mixer.projections
        yield from ((linear, bits) for linear in linears)
        if isinstance(mlp, Experts):
            yield mlp.routed, bits
        if dense := mlp.shared if isinstance(mlp, Experts) else mlp:
            down_bits = SENSITIVE_BITS if is_edge(index, len(decoder.layers)) else bits
            yield from ((dense.gate, bits), (dense.up, bits), (dense.down, down_bits))


class Replacement:
    """Replaces the layers that are stored quantised. With `bits`, it also rounds the language model's others."""

    def __init__(self, matrices: StoredMatrices, family: Family, bits: int | None) -> None:
        self._matrices, self._family, self._bits = matrices, family, bits
        self._stored = {name: stored for stored in matrices.names for name in current_names(family, stored)}
        self._replaced: dict[str, int | None] = {}  # by name, with any bits to round it to

    def replace(self, model: Any) -> None:
        modules, format = dict(model.named_modules()), self._matrices.format
        rounding = dict(_bits_to_round(self._family.decoder(model), self._bits)) if self._bits else {}
        owners = {stored: owner for name, stored in self._stored.items() if (owner := EXPERT.sub("", name)) in modules}
        if strays := [name for name in self._matrices.quantized - owners.keys() if "mtp" not in name.split(".")]:
            raise LackingKernels(f"{min(strays)}, which is no layer of this model")  # transformers might know it
        quantized = {owners[stored] for stored in self._matrices.quantized & owners.keys()}
        for name, module in modules.items():
            if name not in quantized and module not in rounding:
                continue
            stored_bits = format.bits if format and name in quantized else 16
            bits = min(rounding.get(module, 16), stored_bits)
            if type(module) is nn.Linear:
                model.set_submodule(name, QuantizedLinear(module, bits))
            elif hasattr(module, "gate_up_proj"):
                model.set_submodule(name, QuantizedExperts(module, bits))
            else:
                raise LackingKernels(f"a quantised {type(module).__name__}")
            self._replaced[name] = rounding.get(module)

        # Else transformers would list each tensor that `fill` reads as unexpected.
        unread = {stored.rpartition(".")[2] for stored, name in owners.items() if name in self._replaced}
        patterns = [rf"(^|\.){re.escape(ending)}($|[._])" for ending in (*unread, "gate_up_proj")]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *patterns, CACHE_SCALES}

    def fill(self, model: Any) -> None:
        """A matrix at a time."""
        for name, bits in self._replaced.items():
            module = model.get_submodule(name)
            if isinstance(module, QuantizedLinear):
                module.store(_quantized(self._read(name), module, name, bits))
                continue
            for part, holder in zip(("gate_proj", "up_proj", "down_proj"), module.matrices, strict=True):
                experts = [_quantized(each, holder, name, bits) for each in self._experts(name, part, holder.shape)]
                holder.store(QuantizedWeight.stack(experts))

    def _read(self, name: str) -> Weight:
        if name not in self._stored:
            raise ValueError(f"there is no {name}")
        return self._matrices.read(self._stored[name])

    def _experts(self, name: str, part: str, shape: tuple[int, int, int]) -> list[Weight]:
        count, outputs, inputs = shape
        if f"{name}.down_proj" not in self._stored:
            return [self._read(f"{name}.{expert}.{part}") for expert in range(count)]
        if part == "down_proj":
            return self._matrices.read_joined(self._stored[f"{name}.down_proj"], (outputs, inputs))
        both = self._matrices.read_joined(self._stored[f"{name}.gate_up_proj"], (2 * outputs, inputs))
        return [weight[:outputs] if part == "gate_proj" else weight[outputs:] for weight in both]


def _quantized(weight: Weight, holder: QuantizedMatrix, name: str, bits: int | None) -> QuantizedWeight:
    if tuple(weight.shape) != holder.shape[-2:]:
        raise ValueError(f"{name} is {list(weight.shape)}, and config.json says {list(holder.shape[-2:])}")
    if isinstance(weight, QuantizedWeight) and weight.bits <= (bits or 8):
        return weight
    if not bits:
        raise LackingKernels("layers in which only some experts are quantised")
    values = weight if isinstance(weight, Tensor) else weight.dequantized()
    return rounded(values.to(holder.levels.device), bits)
