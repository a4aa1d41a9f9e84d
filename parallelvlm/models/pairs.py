"""Small models known to draft for larger ones: same tokenizer, same frames."""

from pathlib import PurePath

_QWEN25, _QWEN3 = "Qwen/Qwen2.5-VL-{}-Instruct", "Qwen/Qwen3-VL-{}-Instruct"
_LLAVA, _SMOL = "llava-hf/llava-onevision-qwen2-{}-ov-hf", "HuggingFaceTB/SmolVLM2-{}-Video-Instruct"
_SIZES = {
    _SMOL: {"500M": "256M"},
    _LLAVA: {"7b": "0.5b", "72b": "7b"},
    _QWEN25: {"7B": "3B", "32B": "7B", "72B": "7B"},
    _QWEN3: {"8B": "2B", "32B": "4B"},
}
PAIRS = {name.format(large): name.format(small) for name, sizes in _SIZES.items() for large, small in sizes.items()}


def known_drafter(model: str) -> str | None:
    """The hub id of a small drafter for this hub id, or for a folder that is named after one."""
    names = {part.rpartition("--")[2].lower() for part in PurePath(model).parts}  # the hub's cache has org--name
    return next((small for large, small in PAIRS.items() if large.partition("/")[2].lower() in names), None)
