"""Which of the target's states a block drafter is shown."""

import torch
from torch import Tensor

from parallelvlm.drafting.pruning import evenly
from parallelvlm.models import PromptLayout
from parallelvlm.runtime.prompt import TEXT

VISUAL_ROWS = 64


def tap_layers(layers: int, taps: int) -> list[int]:
    """DFlash's layers, counted from 0. Never the last, which other engines expose only after the final norm."""
    spread = [round(1 + index * (layers - 4) / (taps - 1)) for index in range(taps)] if taps > 1 else [layers // 2]
    return sorted({max(0, min(layer, layers - 2)) for layer in spread})


def video_context(layout: PromptLayout, keep: Tensor, cap: int) -> Tensor:
    """The rows before `layout.end` to show: the opening text, and at most `cap` of the kept visual rows.

    The text between frames is left out, because it grows with the video. All text after the video is shown.
    """
    opening = int(layout.placeholders[0]) if layout.end else 0
    kept = (keep & (layout.frames != TEXT)).nonzero()[:, 0]
    return torch.cat([torch.arange(opening), kept[evenly(min(cap, len(kept)), len(kept))]])
