"""Module names from before transformers 4.52, which it renames in a checkpoint's weights but not in its settings."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from safetensors import safe_open

from parallelvlm.models.families import Family

SKIP_LISTS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")  # as each quantiser calls its own
FLOAT_TYPES = ("F32", "BF16", "F16")


def current_name(family: Family, name: str) -> str:
    for pattern, replacement in family.renamed:
        name = re.sub(pattern, replacement, name)
    return name


def current_names(family: Family, name: str) -> set[str]:
    """Under each release of transformers."""
    name = current_name(family, name)
    return {name, *(name.replace(long, short) for long, short in family.shortened)}


def _unquantised_layers(weight_files: Iterable[str]) -> set[str]:
    """The stored names of the layers that have a matrix of floats, and nothing beside it but a bias."""
    matrices, others = set(), set()
    for path in weight_files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 - not a dict
                stored = file.get_slice(key)
                if key.endswith(".weight") and len(stored.get_shape()) == 2 and stored.get_dtype() in FLOAT_TYPES:
                    matrices.add(key.removesuffix(".weight"))
                elif not key.endswith(".bias"):  # such as layer.weight_scale, or layer.weight.absmax
                    others.add(key.partition(".weight.")[0] if ".weight." in key else key.rpartition(".")[0])
    return matrices - others


def with_current_skip_list(settings: Mapping[str, Any], family: Family, weight_files: Iterable[str]) -> dict[str, Any]:
    """A quantization_config whose list of unquantised layers also has their current names.

    The weights say which those are. An old name such as "visual" does not: transformers 4 skipped the tower for it,
    while transformers 5 quantises the tower and saves the name all the same.
    """
    names = {name for stored in _unquantised_layers(weight_files) for name in current_names(family, stored)}
    lists = {field: settings[field] for field in SKIP_LISTS if settings.get(field)}
    return {**settings, **{field: sorted(names.union(listed)) for field, listed in lists.items()}}
