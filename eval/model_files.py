"""The files of a model that decide its answers. A folder also holds logs, optimiser states and notes, which do not."""

import json
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils.hub import cached_file

from parallelvlm.errors import ParallelVLMError, first_line
from parallelvlm.models.loading import SilentBar, read_config
from parallelvlm.storage import reading

# In the order that transformers looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
OTHERS = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja"),
)


def _fetch(source: str, name: str) -> Path | None:
    """As loading does, this asks the hub for its present revision, and takes the cached one when it is offline."""
    try:
        found = cached_file(
            source,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    except OSError as error:
        raise ParallelVLMError(f"cannot fetch {name} of {source}: {first_line(error)}") from error
    return Path(found) if found else None


def _shards(index: Path) -> list[str]:
    with reading(index, "copy or download it again"):
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def model_files(source: str) -> dict[str, Path]:
    """By name. `source` is a folder or a hub id."""
    own_name = read_config(source).get("transformers_weights")
    source = os.path.expanduser(source)  # noqa: PTH111 - a hub id must stay as it is
    if not Path(source).exists():  # in one request; offline, the cache has those that loading needs
        with suppress(OSError):
            snapshot_download(source, allow_patterns=list(OTHERS), tqdm_class=SilentBar)
    folder = (_fetch(source, "config.json") or Path(source, "config.json")).parent
    files = {name: folder / name for name in OTHERS if (folder / name).exists()}
    for name in [own_name] if own_name else WEIGHTS:
        if path := _fetch(source, name):
            shards = _shards(path) if name.endswith(".index.json") else []
            return {name: path} | {shard: found for shard in shards if (found := _fetch(source, shard))} | files
    return files
