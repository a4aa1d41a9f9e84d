"""The supported model families. Each has a file with what differs from `Family`, and a line in `FAMILIES`."""

from typing import Any

from parallelvlm.errors import ParallelVLMError
from parallelvlm.models.families.base import Family, ImageForm, Inputs
from parallelvlm.models.families.llava_onevision import LlavaOneVision
from parallelvlm.models.families.qwen2_5_vl import Qwen25Vl
from parallelvlm.models.families.qwen3_vl import Qwen3Vl
from parallelvlm.models.families.smolvlm import SmolVlm

__all__ = ["FAMILIES", "Family", "ImageForm", "Inputs", "family_of", "unsupported"]

FAMILIES: dict[str, type[Family]] = {
    "llava_onevision": LlavaOneVision,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "smolvlm": SmolVlm,
}


def unsupported(architecture: object) -> ParallelVLMError:
    names = ", ".join(family.name for family in FAMILIES.values())
    return ParallelVLMError(f"the architecture {architecture} is not supported; these are: {names}")


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise unsupported(config.model_type)
    text = config.get_text_config()
    if text.model_type not in ("llama", "qwen2", "qwen2_5_vl_text", "qwen3_vl_text"):
        raise unsupported(f"{config.model_type} on {text.model_type}")
    if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        raise ParallelVLMError("use_sliding_window is not supported")
    if (rope := text.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ParallelVLMError(f"rope_type={rope} is not supported: its angles depend on how many rows run at once")
    return FAMILIES[config.model_type](config)
