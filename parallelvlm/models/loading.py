"""Checkpoints from the hub or a folder. Whatever can be refused is refused before any weight is fetched."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.models.families import FAMILIES, Family, family_of, unsupported
from parallelvlm.models.pairs import known_drafter
from parallelvlm.models.vlm import Vlm
from parallelvlm.options import DTYPES, check_choice

HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def choose_device(device: str | torch.device, name: str = "device") -> torch.device:
    if device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        chosen = torch.device(device)
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise OptionError(f"{name} {device!r} is not available: {first_line(error)}") from error
    return chosen


def choose_dtype(dtype: str | torch.dtype, device: torch.device, config: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    if name != "auto" or device.type == "cpu":
        return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(name, torch.float32)
    declared = (config.dtype, config.get_text_config().dtype)
    return next((half for half in declared if half in HALF_TYPES.values()), torch.bfloat16)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ParallelVLMError(f"cannot load the model {name}: {first_line(error)}") from error


@dataclass(frozen=True)
class Checkpoint:
    """A model's config and processor, with its weights still to come."""

    name: str
    family: Family
    processor: Any

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Checkpoint":
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"a model is a hub id or a folder; got {type(source).__name__}")
        name = os.path.expanduser(source)  # noqa: PTH111 - a hub id must stay as it is
        try:
            settings = PreTrainedConfig.get_config_dict(name)[0]
        except (OSError, ValueError) as error:
            if Path(name).exists():
                raise ParallelVLMError(f"{name} is not a model's folder: {first_line(error)}") from error
            problem = "is no folder, and the Hugging Face hub has no such model or cannot be reached"
            raise ParallelVLMError(f"unknown model: {name} {problem}") from error
        if not settings:
            raise ParallelVLMError(f"{name} is not a model: it has no config.json")
        if settings.get("model_type") not in FAMILIES:
            raise unsupported(f"{settings.get('model_type')} of {name}")
        with _reading(name):
            return cls(name, family_of(AutoConfig.from_pretrained(name)), AutoProcessor.from_pretrained(name))

    @classmethod
    def of(cls, model: Vlm) -> "Checkpoint":
        return cls(model.name, model.family, model.processor)

    def load(self, device: torch.device, wanted: torch.dtype) -> Vlm:
        with _reading(self.name):
            # Weights that will be packed back into 16 bits need never be widened all at once.
            stored = self._half_type() if device.type == "cpu" and wanted == torch.float32 else None
            placement = None if device.type == "cpu" else {"": device}
            model = AutoModelForImageTextToText.from_pretrained(self.name, dtype=stored or wanted, device_map=placement)
        return Vlm(model, self.processor, ours=True, dtype=wanted)

    def _half_type(self) -> torch.dtype | None:
        """The 16-bit type of every stored tensor, if there is one. A config's word for it is not enough."""

        def fetch(file: str) -> str | None:
            return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)

        index = fetch("model.safetensors.index.json")
        shards = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
        types: set[str] = set()
        for path in filter(None, map(fetch, sorted(shards))):
            with safe_open(path, "pt") as file:
                types |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 - not a dict
        return HALF_TYPES.get(types.pop()) if len(types) == 1 else None


def open_small(
    target: Checkpoint, drafter: str, draft_model: Any, draft_device: str | torch.device | None
) -> Callable[[Vlm], Vlm | None]:
    """Checks the small drafter, if there is to be one, and returns what loads it beside the loaded target."""
    device = None if draft_device is None else choose_device(draft_device, "draft_device")
    if draft_model is None and drafter == "small":
        draft_model = known_drafter(target.name)
        if draft_model is None:
            raise OptionError(f"no small drafter is known for {target.name or 'this model'}; name one as draft_model")
    if draft_model is None:
        return lambda _: None
    if drafter not in ("auto", "small"):
        raise OptionError(f"the drafter {drafter} takes no draft_model")
    if isinstance(draft_model, PreTrainedModel):
        _check_pair(target, family_of(draft_model.config), _local_tokenizer(draft_model))
        if device and torch.empty(0, device=device).device != draft_model.device:
            raise OptionError(f"draft_model is on {draft_model.device}; move it to {device}, or give its name")
        return lambda _: Vlm(draft_model, target.processor)
    small = Checkpoint.open(draft_model)
    _check_pair(target, small.family, small.processor.tokenizer)

    def load(beside: Vlm) -> Vlm:
        place = device or beside.stack.device
        alike = place.type == beside.stack.device.type
        return small.load(place, choose_dtype(beside.stack.dtype if alike else "auto", place, small.family.config))

    return load


def _local_tokenizer(model: Any) -> Any:
    """The tokenizer that was saved with a loaded model, if it is on this machine."""
    with suppress(OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
        if set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()):  # with no files, an empty one is made up
            return tokenizer
    return None


def _check_pair(checkpoint: Checkpoint, small: Family, small_tokenizer: Any) -> None:
    """Models pad one vocabulary to different widths, so this compares tokens and not `vocab_size`."""
    target, tokenizer = checkpoint.family, checkpoint.processor.tokenizer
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
