"""Logits from which no token can be picked."""

import math

import torch
from torch import Tensor

from parallelvlm.errors import ParallelVLMError


class NonFiniteLogits(ParallelVLMError):
    """The model has computed NaN or infinity."""

    @classmethod
    def of(cls, dtype: torch.dtype) -> "NonFiniteLogits":
        remedy = "its weights, its adapter or the inputs may be damaged"
        if dtype == torch.float16:
            remedy = 'float16 has probably overflowed, so load it with dtype="bfloat16" or "float32"'
        return cls(f"the model's logits are not finite (NaN or infinity); {remedy}")


def is_finite(row: Tensor) -> bool:
    """Whether a row on the host has a finite best logit and no NaN. Minus infinity only bans a token."""
    return math.isfinite(row.numpy().max())  # the maximum is NaN if any value is


def finite_rows(logits: Tensor) -> Tensor:
    """`is_finite` for each row, with no wait for the device."""
    return logits.amax(1).isfinite()
