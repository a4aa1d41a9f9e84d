"""The matrices in a checkpoint's files. Their own tensors say which are quantised, whatever a skip list calls them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from parallelvlm.kernels.quantized import QuantizedWeight
from parallelvlm.models.quantized.formats import Format, Parts

# All of a layer's experts may be one tensor, and their scales another.
JOINED_EXPERTS = re.compile(r"(?P<matrix>.+\.experts\.(gate_up|down)_proj)(?P<part>_\w+)?")
QUANTIZED_PARTS = ("qweight", "weight_packed")
HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def _matrix_and_part(key: str) -> tuple[str, str]:
    if joined := JOINED_EXPERTS.fullmatch(key):
        return joined["matrix"], f"weight{joined['part'] or ''}"
    matrix, _, part = key.rpartition(".")
    return matrix, part


class StoredMatrices:
    """The matrices in a checkpoint's files, which are open until `closing` ends.

    With no `format`, none is quantised.
    """

    def __init__(self, paths: Iterable[str], format: Format | None, closing: ExitStack) -> None:
        self.format, self.quantized = format, set[str]()
        self._places: dict[str, dict[str, tuple[Any, str]]] = defaultdict(dict)  # each part's file and key
        for path in paths:
            file = closing.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118 - not a dict
                matrix, part = _matrix_and_part(key)
                self._places[matrix][part] = file, key
                is_narrow = part == "weight" and file.get_slice(key).get_dtype().startswith(("F8", "I", "U"))
                if format and (is_narrow or part in QUANTIZED_PARTS):
                    self.quantized.add(matrix)

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def keys_of(self, matrix: str) -> list[str]:
        """The names of a layer's tensors, except its bias."""
        return [key for part, (_, key) in self._places[matrix].items() if part != "bias"]

    def half_type(self, wide_vectors: tuple[str, ...]) -> tuple[torch.dtype | None, dict[str, Tensor]]:
        """The 16-bit type of the tensors that are not quantised, if they have one. A config's word is not enough.

        The few whose names end in `wide_vectors` need not have it, and are returned in float32.
        """
        types, wide = set(), {}
        for matrix, places in self._places.items():
            for part, (file, key) in places.items():
                if key.endswith(wide_vectors):
                    wide[key] = file.get_tensor(key).float()
                elif part == "bias" or not (matrix in self.quantized or part.endswith("_scale")):
                    types.add(file.get_slice(key).get_dtype())
        half = HALF_TYPES.get(types.pop()) if len(types) == 1 else None
        return half, wide if half else {}

    def _parts(self, matrix: str) -> Parts:
        return {part: file.get_tensor(key) for part, (file, key) in self._places[matrix].items()}

    def _weight(self, matrix: str, parts: Parts) -> Tensor | QuantizedWeight:
        try:
            return self.format.read(parts) if self.format and matrix in self.quantized else parts["weight"]
        except KeyError as error:
            raise ValueError(f"{matrix} has no {error.args[0]}") from error
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"{matrix} does not fit its quantization_config: {error}") from error

    def read(self, matrix: str) -> Tensor | QuantizedWeight:
        return self._weight(matrix, self._parts(matrix))

    def read_joined(self, matrix: str, shape: tuple[int, int] | None = None) -> list[Tensor | QuantizedWeight]:
        """Each expert's part. If that is not of this `shape`, it is transposed, as in Qwen3-VL's own checkpoints."""
        parts = {name: part for name, part in self._parts(matrix).items() if part.ndim}
        if shape and parts["weight"].shape[1:] != shape:
            parts = {name: part.mT if part.ndim == 3 else part for name, part in parts.items()}
        experts = range(len(parts["weight"]))
        return [self._weight(matrix, {name: part[each] for name, part in parts.items()}) for each in experts]

    def dequantized(self, prefix: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors whose names begin so, as a checkpoint that is not quantised has them."""

        def values(weight: Tensor | QuantizedWeight) -> Tensor:
            return weight if isinstance(weight, Tensor) else weight.dequantized(dtype)

        tensors: dict[str, Tensor] = {}
        for matrix in (name for name in self._places if f"{name}.".startswith(prefix)):
            unread = self.keys_of(matrix) if matrix in self.quantized else ()
            tensors |= {key: file.get_tensor(key) for file, key in self._places[matrix].values() if key not in unread}
            if unread and JOINED_EXPERTS.fullmatch(matrix):
                tensors[matrix] = torch.stack(list(map(values, self.read_joined(matrix))))
            elif unread:
                tensors[f"{matrix}.weight"] = values(self.read(matrix))
        return tensors
