"""Checkpoints from the hub or a folder. Whatever can be refused is refused before any weight is fetched."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.utils.hub import cached_file

from parallelvlm.errors import OptionError, ParallelVLMError, first_line, is_disk_full, memory_advice
from parallelvlm.models.families import FAMILIES, Family, family_of, unsupported
from parallelvlm.models.generation_config import check_generation_config
from parallelvlm.models.vlm import Vlm
from parallelvlm.options import DTYPES, check_choice
from parallelvlm.runtime.backends import cpu_backend
from parallelvlm.storage import read_json

DeviceMap = str | dict[str, int | str | torch.device] | None
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one holds a vocabulary
JSON_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "model.safetensors.index.json"),
)
REPAIR = "copy or download it again"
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


def _refuse_full_disk(name: str, error: Exception) -> None:
    if is_disk_full(error):
        raise ParallelVLMError(f"the disk is too full to fetch {name}; free some space, or set HF_HOME") from error


@contextmanager
def _reading(name: str, part: str, folder: str = "") -> Iterator[None]:
    """transformers raises errors of any type for a damaged file, and seldom says which file it was."""
    remedy = 'try device_map="auto", tensor_parallel, a 16-bit dtype, or a quantised or smaller model'
    try:
        with memory_advice(f"loading {name}", remedy):
            yield
    except ParallelVLMError:
        raise
    except Exception as error:
        _refuse_full_disk(name, error)
        for file in JSON_FILES:
            if (path := Path(folder or name, file)).is_file():
                read_json(path, REPAIR)
        cause = error.__cause__ if first_line(error).endswith(":") and error.__cause__ else error
        problem = f"there is no {error}" if isinstance(error, KeyError) else first_line(cause)
        raise ParallelVLMError(f"cannot load the {part} of {name}: {problem}") from error


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"a model is a hub id or a folder; got {type(source).__name__}")
    name = os.path.expanduser(source)  # noqa: PTH111 - a hub id must stay as it is
    try:
        settings = dict(PreTrainedConfig.get_config_dict(name)[0])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        _refuse_full_disk(name, error)
        if (path := Path(name, "config.json")).is_file():
            read_json(path, REPAIR)
        if Path(name).exists():
            raise ParallelVLMError(f"{name} is not a model's folder: {first_line(error)}") from error
        problem = "is no folder, and the Hugging Face hub has no such model or cannot be reached"
        raise ParallelVLMError(f"unknown model: {name} {problem}") from error
    if not settings:
        raise ParallelVLMError(f"{name} is not a model: it has no config.json")
    return settings


class SilentBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _small_files(name: str) -> str:
    """A folder with all but the weights. Given a hub id, transformers would ask the hub for each possible file."""
    if not Path(name).exists():
        try:
            return snapshot_download(name, allow_patterns=SMALL_FILES, tqdm_class=SilentBar)
        except OSError as error:  # offline, the cache may hold just what transformers needs
            _refuse_full_disk(name, error)
    return name


def _find(folder: str, file: str) -> str | None:
    """In a folder, or in the cache of a hub id."""
    return cached_file(
        folder, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _load_processor(name: str, folder: str) -> Any:
    with _reading(name, "tokenizer or processor", folder):
        if not any(_find(folder, file) for file in TOKENIZER_FILES):  # transformers would make up an empty one
            problem = f"{name} has no tokenizer files, such as tokenizer.json"
            raise ParallelVLMError(f"{problem}; copy them from the model that it was made from")
        return AutoProcessor.from_pretrained(folder)


def _check_vocabulary(name: str, family: Family, tokenizer: Any) -> None:
    """A token that was added and is never used, such as one for padding, may lie beyond the embedding."""
    size = family.config.get_text_config().vocab_size
    if (highest := max(tokenizer.vocab_size - 1, *family.placeholder_ids)) >= size:
        problem = f"the config.json of {name} has vocab_size={size}, but the model uses token ids up to {highest}"
        raise ParallelVLMError(f"{problem}; set it to the number of rows in the embedding")


def load_weights(name: str, **options: Any) -> Any:
    """The model as transformers loads it, unless its weights do not fit its config."""
    with _reading(name, "weights"):
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    model, report = loaded
    if mismatched := report["mismatched_keys"]:
        key, stored, wanted = min(mismatched)
        size = model.config.get_text_config().vocab_size
        is_vocabulary = wanted[0] == size and stored[1:] == wanted[1:] and ("embed_tokens" in key or "lm_head" in key)
        remedy = f"set its vocab_size to {stored[0]}" if is_vocabulary else "use the one that was saved with them"
        problem = f"{key} is {list(stored)} and not {list(wanted)}"
        raise ParallelVLMError(f"the config.json of {name} does not fit its weights: {problem}; {remedy}")
    if missing := sorted(report["missing_keys"]):
        warnings.warn(f"{name} lacks {len(missing)} tensors, such as {missing[0]}: they are random", stacklevel=3)
    return model


@dataclass(frozen=True)
class Checkpoint:
    """A model's config and processor, with its weights still to come."""

    name: str
    family: Family
    processor: Any
    folder: str = ""  # where its small files are, and its weights too once they have been fetched

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Checkpoint":
        settings, name = read_config(source), os.path.expanduser(source)  # noqa: PTH111 - may be a hub id
        if str(settings.get("model_type")) not in FAMILIES:
            raise unsupported(f"{settings.get('model_type')} of {name}")
        with _reading(name, "config"):
            folder = _small_files(name)
            family = family_of(AutoConfig.from_pretrained(folder))
            if generation_config := _find(folder, "generation_config.json"):
                check_generation_config(Path(generation_config))
        checkpoint = cls(name, family, _load_processor(name, folder), folder)
        _check_vocabulary(name, family, checkpoint.processor.tokenizer)
        if getattr(checkpoint.processor, "chat_template", None):  # `generate_from_inputs` needs none
            checkpoint.check_template()
        return checkpoint

    def check_template(self) -> None:
        """Refuses a chat template that cannot write a question about a video."""
        message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "Why?"}]}
        remedy = "copy chat_template.jinja from the model that it was made from"
        try:
            text = self.processor.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and can raise anything
            raise ParallelVLMError(f"the chat template of {self.name} failed: {first_line(error)}; {remedy}") from error
        for part, mark in (("video", str(getattr(self.processor, "video_token", ""))), ("question", "Why?")):
            if mark not in text:
                raise ParallelVLMError(f"the chat template of {self.name} leaves out the {part}; {remedy}")

    @classmethod
    def of(cls, model: Vlm) -> "Checkpoint":
        return cls(model.name, model.family, model.processor)

    def load(
        self,
        device: torch.device,
        wanted: torch.dtype,
        device_map: DeviceMap = None,
        tensor_parallel: bool = False,
        precision: str = "exact",
    ) -> Vlm:
        placement: dict[str, Any] = {} if device.type == "cpu" else {"device_map": {"": device}}
        if device_map is not None:
            placement = {"device_map": device_map}
        if tensor_parallel:
            placement = {"distributed_config": DistributedConfig(tp_size=self._ranks())}
        # Weights that will be packed back into 16 bits need never be widened all at once.
        plain = not (placement or getattr(self.family.config, "quantization_config", None))
        with _reading(self.name, "weights", self.folder):
            stored = self._half_type() if plain and cpu_backend(device, wanted) else None
        model = load_weights(self.name, dtype=stored or wanted, **placement)
        return Vlm(model, self.processor, ours=True, dtype=wanted, precision=precision)

    def _ranks(self) -> int:
        if "WORLD_SIZE" not in os.environ:
            raise OptionError("tensor_parallel needs a process for each device: start the program with torchrun")
        ranks, heads = int(os.environ["WORLD_SIZE"]), self.family.config.get_text_config().num_key_value_heads
        if heads % ranks:
            raise OptionError(f"{ranks} processes cannot share the {heads} key-value heads of {self.name} evenly")
        return ranks

    def _half_type(self) -> torch.dtype | None:
        """The 16-bit type of every stored tensor, if there is one. A config's word for it is not enough."""
        types: set[str] = set()
        for path in safetensors_files(self.folder or self.name) or safetensors_files(self.name):
            with safe_open(path, "pt") as file:
                types |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 - not a dict
        return HALF_TYPES.get(types.pop()) if len(types) == 1 else None


def safetensors_files(name: str) -> list[str]:
    """The weight files of a folder or a hub id, fetched if need be. If one is missing, it gives none."""

    def fetch(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    index = fetch("model.safetensors.index.json")
    shards = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
    paths = list(filter(None, map(fetch, sorted(shards))))
    return paths if len(paths) == len(shards) else []


def local_tokenizer(model: Any) -> Any:
    """The tokenizer that was saved with a loaded model, if it is on this machine."""
    with suppress(OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
        if set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()):  # with no files, an empty one is made up
            return tokenizer
    return None
