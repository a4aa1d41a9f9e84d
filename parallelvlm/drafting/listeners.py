"""Hands the target's hidden states to those who read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallelvlm.drafting.protocol import Draft, Listener
from parallelvlm.runtime.stack import Recorder


class ListenerTap(Recorder):
    """Hands a prefill's states to its listeners. Each gets them as soon as its last layer has run."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        super().__init__(sorted({layer for listener in listeners for layer in listener.taps}))
        self._listeners = [listener for listener in listeners if listener.taps]
        self._states: dict[int, Tensor] = {}  # by listener, [rows, taps, width]: filled in place, and then given away

    def __call__(self, layer: int, hidden: Tensor) -> None:
        for index, listener in enumerate(self._listeners):
            if layer == min(listener.taps):
                self._states[index] = hidden.new_empty(len(hidden), len(listener.taps), hidden.shape[1])
            for place, tap in enumerate(listener.taps):
                if tap == layer:
                    self._states[index][:, place] = hidden
            if layer == max(listener.taps):
                listener.observe(self._states.pop(index).flatten(1))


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
        return torch.cat(self._states) if len(self._states) > 1 else self._states[0]
