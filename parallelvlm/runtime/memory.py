"""How much memory a prompt takes at the peak of its prefill."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Need(NamedTuple):
    """The bytes that one thing takes on a device."""

    device: torch.device
    per_row: float = 0.0  # of the prompt
    most_rows: float = math.inf  # past these it grows no more
    fixed: float = 0.0

    def for_share(self, share: float) -> "Need":
        """The same need for a model that reads only this share of the rows."""
        return self._replace(per_row=self.per_row * share, most_rows=self.most_rows / share if share else 0)


def peak_bytes(needs: Sequence[Need], device: torch.device, rows: int) -> float:
    return sum(need.fixed + need.per_row * min(rows, need.most_rows) for need in needs if need.device == device)
