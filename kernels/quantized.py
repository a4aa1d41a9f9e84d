"""The weight formats that quantised checkpoints are mapped to, as the CPU and Triton kernels both take them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

Kind = Literal["int4", "int8", "fp8"]
TENSORS = ("levels", "scales", "zeros", "order")


def pack_nibbles(levels: Tensor) -> Tensor:
    """Along the last axis, with the first of each two in the low half of a byte."""
    levels = pad(levels, (0, levels.shape[-1] % 2))
    return levels[..., ::2] | levels[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose values are `scale * (level - zero)`, with a scale and a zero for each `group` of a row's inputs.

    Each tensor may have a first axis of experts.
    """

    kind: Kind
    inputs: int
    group: int  # the last of a row may be shorter
    levels: Tensor  # uint8 [outputs, bytes]: unsigned integers as `pack_nibbles` has them, or the bits of E4M3
    scales: Tensor  # [outputs, groups], in any float type
    zeros: Tensor | None = None  # uint8 [outputs, groups]; FP8 has none
    order: Tensor | None = None  # int32 [inputs]: the input of each column, if GPTQ has reordered them

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.levels.shape[:-1], self.inputs)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, index: int | slice | Tensor) -> "QuantizedWeight":
        """One expert's matrix, or some rows of a matrix."""
        parts = {name: part[index] for name, part in self.tensors.items() if part.ndim > 1}
        return replace(self, **parts)  # type: ignore[arg-type]

    def is_like(self, other: "Tensor | QuantizedWeight") -> bool:
        """Whether one product can read both."""
        if not isinstance(other, QuantizedWeight) or (self.kind, self.group) != (other.kind, other.group):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    def dequantized(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of one matrix. It is computed in float32, and rounded once."""
        levels = unpack_nibbles(self.levels) if self.kind == "int4" else self.levels
        levels = pad(levels, (0, self.scales.shape[1] * self.group - levels.shape[1])).unflatten(1, (-1, self.group))
        values: Tensor = (levels.view(torch.float8_e4m3fn) if self.kind == "fp8" else levels).float()
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values = values.mul_(self.scales[..., None]).flatten(1)[:, : self.inputs].to(dtype)
        return values if self.order is None else values[:, self.order.argsort()]

    @staticmethod
    def stack(experts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        first = experts[0]
        if any((each.kind, each.group) != (first.kind, first.group) for each in experts):
            raise ValueError("the experts of one layer are quantised in different ways")
        if any(each.order is not None for each in experts):
            natural = torch.arange(first.inputs, dtype=torch.int32, device=first.levels.device)
            experts = [replace(each, order=natural) if each.order is None else each for each in experts]
        parts = {name: torch.stack([each.tensors[name] for each in experts]) for name in experts[0].tensors}
        return replace(first, **parts)  # type: ignore[arg-type]
