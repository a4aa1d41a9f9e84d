"""An EAGLE-3 drafter's config.json, in either public layout.

The `speculators` package nests the layer's shape in `transformer_layer_config`. EAGLE's own code, SpecForge and
AngelSlim write a Llama config with a few more settings.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
STATE_IDS = "eagle_aux_hidden_state_layer_ids"


def is_eagle_config(settings: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in settings:
        return bool(settings["speculators_model_type"] == "eagle3")
    is_named = any("eagle3" in str(name).lower() for name in settings.get("architectures") or ())
    return is_named or (settings.get("model_type") == "llama" and "draft_vocab_size" in settings)


def _taps(settings: Mapping[str, Any], layers: int) -> list[int]:
    """The layers whose outputs are read. `speculators` and vLLM count states, of which the embeddings are the first."""
    if states := settings.get(STATE_IDS):
        return [state - 1 for state in states]
    listed = (settings.get("eagle_config") or {}).get(STATE_IDS) or settings.get("aux_hidden_states_layer_ids")
    return list(listed or (1, layers // 2 - 1, layers - 4))


def _rope(layer: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings in transformers 5's form, from either layout."""
    rope = {name: layer[name] for name in ("rope_theta", "partial_rotary_factor") if layer.get(name)}
    rope |= layer.get("rope_parameters") or layer.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    rope.pop("type", None)
    return {"rope_theta": 10000.0} | rope | {"rope_type": "default" if kind == "mrope" else kind}


def _shape(layer: Mapping[str, Any], rope: Mapping[str, Any]) -> Any:
    heads = layer["num_attention_heads"]
    return Qwen3Config(
        **{name: layer[name] for name in SIZES},
        **{name: layer[name] for name in ("hidden_act", "rms_norm_eps", "max_position_embeddings") if name in layer},
        num_hidden_layers=1,
        num_key_value_heads=layer.get("num_key_value_heads") or heads,
        head_dim=layer.get("head_dim") or layer["hidden_size"] // heads,
        rope_parameters={name: value for name, value in rope.items() if not name.startswith(("mrope", "partial"))},
    )


@dataclass(frozen=True)
class EagleConfig:
    shape: Any  # of its layer, as transformers has it
    taps: list[int]
    target_width: int
    target_name: str | None
    turned: float  # the share of each head that RoPE turns
    mrope_section: list[int] | None
    window: int | None
    norm_before_residual: bool
    norm_output: bool  # whether the next step gets its output after the last norm

    @classmethod
    def of(cls, settings: Mapping[str, Any], target_layers: int) -> "EagleConfig":
        """Raises a ValueError for a kind of network that is not implemented."""
        is_nested = "transformer_layer_config" in settings
        layer = settings["transformer_layer_config"] if is_nested else settings
        if (count := layer.get("num_hidden_layers", 1)) != 1:
            raise ValueError(f"it has {count} layers, and only one is supported")
        rope = _rope(layer)
        slides = "sliding_attention" in (layer.get("layer_types") or ()) or layer.get("use_sliding_window")
        verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
        return cls(
            shape=_shape(layer, rope),
            taps=_taps(settings, target_layers),
            target_width=settings.get("target_hidden_size") or layer["hidden_size"],
            target_name=verifier.get("name_or_path"),
            turned=rope.get("partial_rotary_factor", 1.0),
            # `speculators` copies the target's section, but trains on one axis.
            mrope_section=None if is_nested else rope.get("mrope_section"),
            window=layer.get("sliding_window") if slides else None,
            norm_before_residual=bool(settings.get("norm_before_residual")),
            norm_output=bool(settings.get("norm_output")),
        )

    def for_rotary(self, with_axes: bool = False) -> Any:
        """The config of a rotary module, whose heads are only the part that turns."""
        config = copy.deepcopy(self.shape)
        config.head_dim = int(config.head_dim * self.turned)
        if with_axes:
            config.rope_parameters["mrope_section"] = self.mrope_section
        return config

    def mismatch(self, text: Any) -> str | None:
        """How it differs from a drafter for a language model with this config."""
        sizes = {"hidden_size": self.target_width, "vocab_size": self.shape.vocab_size}
        problems = [
            f"its {name} is {own}, not {getattr(text, name)}"
            for name, own in sizes.items()
            if own != getattr(text, name)
        ]
        if outside := [tap for tap in self.taps if tap not in range(text.num_hidden_layers)]:
            problems.append(f"it reads layer {outside[0]}, and this model's are 0 to {text.num_hidden_layers - 1}")
        return "; ".join(problems) or None
