"""Which of the target's states a block drafter is shown."""

import torch
from torch import Tensor

from parallelvlm.models import Footage
from parallelvlm.prompt import TEXT
from parallelvlm.pruning import evenly

VISUAL_ROWS = 64


def tap_layers(layers: int, taps: int) -> list[int]:
    """DFlash's layers, counted from 0. Never the last, which other engines expose only after the final norm."""
    spread = [round(1 + index * (layers - 4) / (taps - 1)) for index in range(taps)] if taps > 1 else [layers // 2]
    return sorted({max(0, min(layer, layers - 2)) for layer in spread})


def video_context(footage: Footage, keep: Tensor, cap: int) -> Tensor:
    """The rows before `footage.end` to show: the opening text, and at most `cap` of the kept visual rows.

    The text between frames is left out, because it grows with the video. All text after the video is shown.
    """
    opening = int(footage.placeholders[0]) if footage.end else 0
    kept = (keep & (footage.frames != TEXT)).nonzero()[:, 0]
    return torch.cat([torch.arange(opening), kept[evenly(min(cap, len(kept)), len(kept))]])
