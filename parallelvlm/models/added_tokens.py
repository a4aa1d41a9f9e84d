"""The vocabulary of an adapter that was trained with added tokens. peft records its size nowhere."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.runtime.placement import is_resident

# The tensors of an adapter that have an entry for every token, and the axis on which they have it.
TOKEN_AXES = {
    r"\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$": 0,
    r"\.lm_head\.lora_B\.weight$": 0,
    r"\.embed_tokens\.lora_embedding_A$": 1,
}


def saved_size(tensors: Mapping[str, Tensor]) -> int | None:
    """The size of the vocabulary in training, if a tensor shows it. It can be less than the base's, which is padded."""
    for name, tensor in tensors.items():
        for pattern, axis in TOKEN_AXES.items():
            if re.search(pattern, name):
                return tensor.shape[axis]
    return None


def trained_ids(settings: Mapping[str, Any]) -> list[int]:
    """The tokens whose rows were trained on their own. `settings` is an adapter_config.json."""
    ids = settings.get("trainable_token_indices") or settings.get("token_indices") or []
    return [token for each in ids.values() for token in each] if isinstance(ids, dict) else list(ids)


def added_ids(tokenizer: Any) -> set[int]:
    """The added tokens that a prompt may hold. A token for padding is in no prompt."""
    return set(tokenizer.get_added_vocab().values()) - {tokenizer.pad_token_id}


@torch.no_grad()
def resize_vocabulary(model: Any, size: int) -> None:
    """A new row is the mean of the old ones, unless the adapter replaces it. transformers adds a trace of noise."""
    before = model.config.get_text_config().vocab_size
    if size == before:
        return
    if not all(is_resident(table.weight) for table in _tables(model)):
        problem = "the adapter resizes the embedding and the head, which cannot be offloaded then"
        raise OptionError(f"{problem}; keep both on a device in device_map")
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in _tables(model):
        table.weight[before:] = table.weight[:before].mean(0)


def _tables(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()
