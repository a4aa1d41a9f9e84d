"""A model's files, in a folder or on the Hugging Face hub."""

import errno
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from transformers import PreTrainedConfig
from transformers.utils.hub import cached_file

from parallelvlm.errors import (
    OptionError,
    ParallelVLMError,
    causes,
    first_line,
    is_disk_full,
    memory_advice,
    system_reason,
)
from parallelvlm.options import HubOptions
from parallelvlm.system.storage import read_json

SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt")
JSON_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "model.safetensors.index.json", "adapter_config.json"),
)
GGUF_NAME = re.compile(r"[.-]gguf(:\w+)?$", re.IGNORECASE)  # llama.cpp takes a kind of file after a colon
REPAIR = "copy or download it again"
UNWRITABLE = (errno.EACCES, errno.EROFS)

# transformers patches its own classes while it loads. Two loads that overlap leave weight tying off for good.
_LOADING = threading.Lock()


class _SilentBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _is_missing(error: HfHubHTTPError) -> bool:
    """To a caller who is not logged in, the hub answers 401 for a repository that does not exist."""
    return isinstance(error, RepositoryNotFoundError) or error.response.status_code == HTTPStatus.NOT_FOUND


@dataclass(frozen=True)
class Repository:
    name: str  # a folder or a hub id
    hub: HubOptions

    @classmethod
    def of(cls, source: str | os.PathLike[str], hub: HubOptions | None = None) -> "Repository":
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"a model is a hub id or a folder; got {type(source).__name__}")
        return cls(os.path.expanduser(source), hub or HubOptions())  # noqa: PTH111 - a hub id must stay as it is

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments for the loaders of transformers, peft and the hub."""
        return {name: value for name, value in asdict(self.hub).items() if value is not None}

    def find(self, file: str) -> str | None:
        """Its path, fetched if need be. Offline, it is looked for in the cache."""
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, file, **self.keywords, **lenient)

    def small_files(self, patterns: Sequence[str] = SMALL_FILES) -> "Repository":
        """A folder with all but the weights. Given a hub id, transformers would ask the hub for each possible file."""
        if not Path(self.name).exists():
            try:
                options = {"allow_patterns": list(patterns), "tqdm_class": _SilentBar, **self.keywords}
                return Repository.of(snapshot_download(self.name, **options))
            except OSError as error:  # offline, the cache may hold just what transformers needs
                self._refuse_full_disk(error)
        return self

    def safetensors_files(self) -> list[str]:
        """The weight files, fetched if need be. If one is missing, it gives none."""

        def fetch(file: str) -> str | None:
            return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.keywords)

        index = fetch("model.safetensors.index.json")
        shards = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
        paths = list(filter(None, map(fetch, sorted(shards))))
        return paths if len(paths) == len(shards) else []

    def load(self, model_class: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """The model that transformers loads from here, and its report of the tensors that did not fit."""
        with _LOADING:
            model, report = model_class.from_pretrained(self.name, output_loading_info=True, **self.keywords, **options)
        return model, report

    def _refuse_gguf(self) -> None:
        """Refuses GGUF, known by the name or the files. A repository of it may have a config.json too."""
        if os.path.isdir(self.name):  # noqa: PTH112 - Path's raises on long names
            kinds = {file.suffix for file in Path(self.name).glob("*")}
            is_gguf = ".gguf" in kinds and not kinds & {".safetensors", ".bin"}
        else:
            is_gguf = bool(GGUF_NAME.search(self.name))
        if is_gguf:
            remedy = 'give the model that it was made from, with weights="int4" or "int8"'
            raise ParallelVLMError(f"{self.name} is in llama.cpp's GGUF format, which is not supported; {remedy}")

    def config(self) -> dict[str, Any]:
        self._refuse_gguf()
        try:
            settings = dict(PreTrainedConfig.get_config_dict(self.name, **self.keywords)[0])
        except (OSError, ValueError, TypeError, AttributeError) as error:
            self.explain_failed_fetch(error)
            if (path := Path(self.name, "config.json")).is_file():
                read_json(path, REPAIR)
            if Path(self.name).exists():
                raise ParallelVLMError(f"{self.name} is not a model's folder: {first_line(error)}") from error
            wanted = f"model with the revision {self.hub.revision}" if self.hub.revision else "model"
            problem = f"the Hugging Face hub has no such {wanted} (a private one needs a token) or cannot be reached"
            problem = f"the cache has no such {wanted} for local_files_only" if self.hub.local_files_only else problem
            raise ParallelVLMError(f"unknown model: {self.name} is no folder, and {problem}") from error
        if not settings:
            raise ParallelVLMError(f"{self.name} is not a model: it has no config.json")
        return settings

    def _refuse_full_disk(self, error: Exception) -> None:
        if is_disk_full(error):
            remedy = "free some space, or set HF_HOME"
            raise ParallelVLMError(f"the disk is too full to fetch {self.name}; {remedy}") from error

    def explain_failed_fetch(self, error: Exception) -> None:
        """Raises with the true reason, unless that is a missing file or a hub that cannot be reached."""
        self._refuse_full_disk(error)
        for cause in causes(error):
            if isinstance(cause, GatedRepoError):
                page = f"{constants.ENDPOINT}/{self.name}"
                remedy = f"accept its terms at {page}, and log in with `hf auth login` or give a token"
                raise ParallelVLMError(f"{self.name} is gated: {remedy}") from error
            if isinstance(cause, HfHubHTTPError) and not _is_missing(cause):
                raise ParallelVLMError(f"the Hugging Face hub refused {self.name}: {first_line(cause)}") from error
            if isinstance(cause, OSError) and cause.errno in UNWRITABLE and not os.path.lexists(self.name):
                problem = f"cannot fetch {self.name} into the cache ({system_reason(cause)})"
                raise ParallelVLMError(f"{problem}; set HF_HOME or cache_dir to a folder of your own") from error

    @contextmanager
    def reading(self, part: str, folder: str = "") -> Iterator[None]:
        """transformers raises errors of any type for a damaged file, and seldom says which file it was."""
        remedy = 'try device_map="auto", tensor_parallel, a 16-bit dtype, or a quantised or smaller model'
        try:
            with memory_advice(f"loading {self.name}", remedy):
                yield
        except ParallelVLMError:
            raise
        except Exception as error:
            self.explain_failed_fetch(error)
            for file in JSON_FILES:
                if (path := Path(folder or self.name, file)).is_file():
                    read_json(path, REPAIR)
            problem = f"there is no {error}" if isinstance(error, KeyError) else first_line(error)
            raise ParallelVLMError(f"cannot load the {part} of {self.name}: {problem}") from error
