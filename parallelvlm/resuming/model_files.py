"""The files of a model that decide its answers. A folder also holds logs, optimiser states and notes, which do not."""

import json
from pathlib import Path

from parallelvlm.errors import ParallelVLMError, first_line
from parallelvlm.models.hub import REPAIR, Repository
from parallelvlm.models.loading import Checkpoint
from parallelvlm.system.storage import reading

# In the order that transformers looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
OTHERS = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja"),
)


def models_of(checkpoint: Checkpoint) -> dict[str, Repository]:
    """The model and any adapter, by their roles. An adapter that was given as the model is taken apart into both."""
    adapter = {"adapter": checkpoint.adapter.repository} if checkpoint.adapter else {}
    return {"model": checkpoint.repository} | adapter


def _fetch(source: Repository, name: str) -> Path | None:
    """As loading does, this asks the hub for its present revision, and takes the cached one when it is offline."""
    try:
        found = source.find(name)
    except OSError as error:
        raise ParallelVLMError(f"cannot fetch {name} of {source.name}: {first_line(error)}") from error
    return Path(found) if found else None


def _shards(index: Path) -> list[str]:
    with reading(index, REPAIR):
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def model_files(source: Repository) -> dict[str, Path]:
    """The files that make up a model, by name."""
    is_adapter = _fetch(source, "adapter_config.json") and not _fetch(source, "config.json")
    own_name = None if is_adapter else source.config().get("transformers_weights")
    source.small_files(OTHERS)  # in one request
    config = _fetch(source, "adapter_config.json" if is_adapter else "config.json")
    folder = config.parent if config else Path(source.name)
    files = {name: folder / name for name in OTHERS if (folder / name).exists()}
    for name in [own_name] if own_name else WEIGHTS:
        if path := _fetch(source, name):
            shards = _shards(path) if name.endswith(".index.json") else []
            return {name: path} | {shard: found for shard in shards if (found := _fetch(source, shard))} | files
    return files
