"""The target's states that a shape head reads."""

import torch
from torch import Tensor

from parallelvlm.models import PromptLayout
from parallelvlm.runtime.prompt import TEXT
from parallelvlm.runtime.stack import Recorder


class HeadFeatures:
    """Listens to a scene's prefills. It keeps the taps of the video, and of the text in the latest one."""

    def __init__(self, taps: list[int], layout: PromptLayout) -> None:
        self._taps, self._recorder, self._layout = taps, Recorder(taps), layout
        self._states: list[Tensor] = []  # the video's, then each pass's text

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in self._states)

    @property
    def visual(self) -> Tensor:
        return self._states[0]

    def query(self, first: int, stop: int) -> Tensor:
        """The mean of some text rows, counted back from the last."""
        text = torch.cat(self._states[1:])
        return text[len(text) - first : len(text) - stop].float().mean(0)

    def rewind(self, rows: int) -> None:
        del self._states[1 if rows else 0 :]

    def tap(self, layer: int, hidden: Tensor) -> None:
        self._recorder(layer, hidden)
        if layer == max(self._taps):
            states, self._recorder = self._recorder.states(), Recorder(self._taps)
            if not self._states:
                self._states, states = [states[self._layout.frames != TEXT]], states[self._layout.end :].clone()
            self._states.append(states)
