"""Hands the target's hidden states to those who read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallelvlm.drafting.protocol import Draft, Listener
from parallelvlm.runtime.stack import Recorder


class ListenerTap(Recorder):
    """For a prefill. Each listener gets its states as soon as its last layer has run."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        super().__init__(sorted({layer for listener in listeners for layer in listener.taps}))
        self._listeners = [listener for listener in listeners if listener.taps]

    def __call__(self, layer: int, hidden: Tensor) -> None:
        super().__call__(layer, hidden)
        for listener in self._listeners:
            if layer == max(listener.taps):
                listener.observe(self.states(listener.taps))


class StateRecorder:
    """A listener that keeps the states of every row that its request computed and kept."""

    def __init__(self, taps: Sequence[int]) -> None:
        self.taps, self._states = taps, list[Tensor]()

    def observe(self, states: Tensor) -> None:
        self._states.append(states)

    def verified(self, draft: Draft, rows: Sequence[int]) -> None:
        self._states[-1] = self._states[-1][list(rows)]

    def states(self) -> Tensor:
        """[rows, taps * width]"""
        return torch.cat(self._states)
