"""Refuses weights that do not fit their config. transformers only logs that, and loads another model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from parallelvlm.errors import ParallelVLMError

OTHER_CONFIG = "use the one that was saved with them"


def _layers(numbers: Iterable[int]) -> str:
    listed = sorted(numbers)
    return f"layer{'s' * (len(listed) > 1)} {', '.join(map(str, listed))}"


def _wrong_shapes(model: Any, mismatched: Iterable[Any]) -> Iterator[str]:
    size = model.config.get_text_config().vocab_size
    for key, stored, wanted in sorted(mismatched):
        is_vocabulary = wanted[0] == size and stored[1:] == wanted[1:] and ("embed_tokens" in key or "lm_head" in key)
        remedy = f"set its vocab_size to {stored[0]}" if is_vocabulary else OTHER_CONFIG
        yield f"{key} is {list(stored)} and not {list(wanted)}; {remedy}"


def _left_over(name: str, layers: nn.ModuleList, unexpected: Iterable[str]) -> set[int]:
    matches = (re.match(rf"{re.escape(name)}\.(\d+)\.", key) for key in unexpected)
    return {int(match[1]) for match in matches if match} - set(range(len(layers)))


def _absent(name: str, layers: nn.ModuleList, missing: set[str]) -> Iterator[int]:
    for number, layer in enumerate(layers):
        keys = {key for key, _ in layer.named_parameters(f"{name}.{number}")}
        if keys and keys <= missing:
            yield number


def _wrong_depths(model: Any, unexpected: Iterable[str], missing: set[str]) -> Iterator[str]:
    """Only whole layers count. Other tensors that are left over, such as a trainer's value head, do no harm."""
    for name, layers in model.named_modules():
        if not isinstance(layers, nn.ModuleList):
            continue
        depth = f"{name} has {len(layers)} layer{'s' * (len(layers) != 1)}"
        if left_over := _left_over(name, layers, unexpected):
            yield f"{depth}, and the weights of {_layers(left_over)} are left over; {OTHER_CONFIG}"
        if absent := list(_absent(name, layers, missing)):
            yield f"{depth}, and there are no weights for {_layers(absent)}; copy or download both again"


def check_load_report(name: str, model: Any, report: Mapping[str, Any]) -> None:
    """`report` is the loading info of transformers' `from_pretrained`."""
    missing = set(report["missing_keys"])
    shapes = _wrong_shapes(model, report["mismatched_keys"])
    depths = _wrong_depths(model, report["unexpected_keys"], missing)
    if problem := next(shapes, None) or next(depths, None):
        raise ParallelVLMError(f"the config.json of {name} does not fit its weights: {problem}")
    if missing:
        is_head = missing == {"lm_head.weight"}
        remedy = "if it shares the embedding's, set tie_word_embeddings" if is_head else "copy or download it again"
        raise ParallelVLMError(f"{name} lacks {len(missing)} of its tensors, such as {min(missing)}; {remedy}")
