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
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.utils.hub import cached_file

from parallelvlm.backends import cpu_backend
from parallelvlm.errors import OptionError, ParallelVLMError, first_line, memory_advice
from parallelvlm.models.families import FAMILIES, Family, family_of, unsupported
from parallelvlm.models.vlm import Vlm
from parallelvlm.options import DTYPES, check_choice

DeviceMap = str | dict[str, int | str | torch.device] | None
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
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
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise ParallelVLMError(f"cannot load the model {name}: {first_line(error)}") from error


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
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
    return dict(settings)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _small_files(name: str) -> str:
    """A folder with all but the weights. Given a hub id, transformers would ask the hub for each possible file."""
    if not Path(name).exists():
        with suppress(OSError):  # offline, the cache may hold just what transformers needs
            return snapshot_download(name, allow_patterns=SMALL_FILES, tqdm_class=_NoBar)
    return name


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
        if settings.get("model_type") not in FAMILIES:
            raise unsupported(f"{settings.get('model_type')} of {name}")
        with _reading(name):
            folder = _small_files(name)
            return cls(
                name, family_of(AutoConfig.from_pretrained(folder)), AutoProcessor.from_pretrained(folder), folder
            )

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
        remedy = 'try device_map="auto", tensor_parallel, a 16-bit dtype, or a quantised or smaller model'
        with _reading(self.name), memory_advice(f"loading {self.name}", remedy):
            # Weights that will be packed back into 16 bits need never be widened all at once.
            plain = not (placement or getattr(self.family.config, "quantization_config", None))
            stored = self._half_type() if plain and cpu_backend(device, wanted) else None
            loaded: Any = AutoModelForImageTextToText.from_pretrained(
                self.name, dtype=stored or wanted, output_loading_info=True, **placement
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            warnings.warn(
                f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}: they are random", stacklevel=2
            )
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
