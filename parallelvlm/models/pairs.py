"""Which small models can draft for which larger ones."""

from pathlib import PurePath
from typing import Any

from parallelvlm.errors import ParallelVLMError
from parallelvlm.models.families import Family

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


def check_pair(target: Family, tokenizer: Any, small: Family, small_tokenizer: Any) -> None:
    """Models pad one vocabulary to different widths, so this compares tokens and not `vocab_size`."""
    same = target.placeholder_ids == small.placeholder_ids
    if small_tokenizer is not None:
        fewer, more = sorted((tokenizer.get_vocab(), small_tokenizer.get_vocab()), key=len)
        same = same and fewer.items() <= more.items()
    if not same:
        raise ParallelVLMError("the draft model has another tokenizer than the target; use one of the same series")
    if small.name != target.name:
        raise ParallelVLMError(f"a {small.name} model cannot draft for a {target.name} model")
    if small.geometry != target.geometry:
        raise ParallelVLMError("the draft model takes frames of another size than the target's")
