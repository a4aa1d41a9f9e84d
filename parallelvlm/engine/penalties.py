"""OpenAI's rules on logits, which transformers lacks. Both work on any device, and never wait for it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.runtime import ops


class LogitBias:
    """A fixed amount for each of some tokens."""

    def __init__(self, biases: Mapping[int, float], vocabulary: int) -> None:
        if (highest := max(biases)) >= vocabulary:
            raise OptionError(f"logit_bias has the token id {highest}, and the model's ids are below {vocabulary}")
        amounts = torch.zeros(vocabulary)
        amounts[list(biases)] = torch.tensor(list(biases.values()))
        self._amounts = {amounts.device: amounts}

    def on(self, device: torch.device) -> Tensor:
        """[vocabulary]"""
        if device not in self._amounts:
            self._amounts[device] = ops.to_device(self._amounts[torch.device("cpu")], device)
        return self._amounts[device]

    def __call__(self, ids: Tensor | None, scores: Tensor) -> Tensor:
        return scores + self.on(scores.device)[: scores.shape[1]]


class CountPenalty(NamedTuple):
    """The presence and frequency penalties. Unlike the repetition penalty, they count no token of the prompt."""

    presence: float
    frequency: float
    prompt_length: int

    def of(self, counts: Tensor) -> Tensor:
        """What tokens lose for having been written so many times."""
        return self.frequency * counts + self.presence * (counts > 0)

    def after(self, written: Tensor, scores: Tensor, is_counted: Tensor | None = None) -> Tensor:
        """`scores` [rows, vocabulary] after the tokens `written` [rows, n], or after those that are counted."""
        weights = torch.ones_like(written) if is_counted is None else is_counted
        tokens = written.clamp(max=scores.shape[1] - 1)
        return scores - self.of(torch.zeros_like(scores).scatter_add_(1, tokens, weights.to(scores.dtype)))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return self.after(ids[:, self.prompt_length :], scores)
