"""VFlash's drafter: a block network whose one block is a whole shape, three digit slots to a coordinate."""

import math

import torch
from torch import Tensor, nn

from parallelvlm.drafting.block.config import BlockConfig
from parallelvlm.drafting.block.network import BlockNetwork, PathSelector, RmsNorm
from parallelvlm.locating.shapes import BOX, Shape

DIGITS, VALUES = 3, 1000  # a coordinate is 0.000 to 0.999, whatever the target's own notation
ROLES = 7  # a box's four edges, and a path's three axes
WAVES = (0.5, 1, 2, 3, 5, 8)  # half turns across the frame, or across the video
SELECTOR_RANK = 32


def waves(places: Tensor) -> Tensor:
    """Places from 0 to 1 [..., axes] as features [..., axes * 2 * waves]."""
    angles = (places[..., None] * places.new_tensor(WAVES) * math.pi).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Standardize(nn.Module):
    """A few of a language model's channels are thousands of times the others. This gives each the same spread."""

    mean: Tensor
    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("gain", torch.ones(channels))

    def fit(self, states: Tensor) -> None:
        spread = states.float().std(0, correction=0)
        self.mean, self.gain = states.float().mean(0), (spread + 0.1 * spread.mean() + 1e-6).reciprocal()

    def forward(self, states: Tensor) -> Tensor:
        return (states.float() - self.mean) * self.gain


class ShapeNetwork(BlockNetwork):
    """It writes only digits, so it has embeddings and a head of its own, and can be narrower than the target."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        width, channels = self.fc.out_features, self.fc.in_features
        self.even_visual, self.even_query = Standardize(channels), Standardize(channels)
        self.query_fc, self.query_norm = nn.Linear(channels, width, bias=False), RmsNorm(width, 1e-6)
        self.place_fc, self.time_fc = (nn.Linear(axes * 2 * len(WAVES), width, bias=False) for axes in (2, 1))
        self.slot_codebook = nn.Parameter(torch.randn(ROLES, DIGITS, width) / 2)
        self.digit_head = nn.Parameter(torch.zeros(DIGITS, width, 10))
        self.digit_selector = PathSelector((DIGITS - 1) * 10, width, SELECTOR_RANK)
        self.wave_fc = nn.Linear(DIGITS * width, 2 * len(WAVES), bias=False)
        nn.init.zeros_(self.wave_fc.weight)
        nn.init.normal_(self.digit_selector.predecessor_codebook)
        for placing in (self.place_fc, self.time_fc):
            nn.init.normal_(placing.weight, std=placing.in_features**-0.5)

    def rotation(self, like: Tensor, positions: Tensor) -> list[Tensor]:
        """None. Where a row is has to come out in its value, so it is added to the row, as a share of the whole."""
        return super().rotation(like, torch.zeros_like(positions))

    def see(self, evened: Tensor, grid: tuple[int, int, int], shift: Tensor | float = 0) -> list[Tensor]:
        """The memory of visual rows [frames * down * across, taps * width], placed `shift` [x, y] further on."""
        frames, down, across = grid
        cells = torch.cartesian_prod((torch.arange(down) + 0.5) / down, (torch.arange(across) + 0.5) / across)
        cells = cells.flip(-1) + shift
        times = torch.linspace(1, 0, frames).flip(0)[:, None, None]  # a lone frame is the last
        places = self.place_fc(waves(cells.to(evened.device))) + self.time_fc(waves(times.to(evened.device)))
        return self.remember(self.context(evened) + places.flatten(0, 1))

    def write(self, memory: list[Tensor], evened: Tensor, shape: Shape) -> Tensor:
        """Gives each value's log-probability, [queries, coordinates, VALUES], for queries [queries, taps * width]."""
        if shape == BOX:
            slots, times = self.slot_codebook[None, :4], torch.ones(1)
        else:
            slots, times = self.slot_codebook[None, 4 : 4 + shape.dimensions], torch.linspace(0, 1, shape.points)
        slots = slots + self.time_fc(waves(times.to(evened.device)[:, None, None, None]))
        query = self.query_norm(self.query_fc(evened))[:, None]
        blocks = torch.cat([query, query + slots.flatten(0, 2)], 1)  # the query is the anchor
        anchors = torch.full((len(blocks),), memory[0].shape[2], device=blocks.device)
        return self._values(self(blocks, anchors, memory).unflatten(1, (-1, DIGITS)))

    def _values(self, hidden: Tensor) -> Tensor:
        """A value's score is the sum of its digits'. Slots are written side by side, so two terms tie them together.

        DFlash 2's path selector scores each digit after the one before. A sum of waves makes close values score alike.
        """
        selector, logits = self.digit_selector, torch.einsum("qcdw,dwn->qcdn", hidden, self.digit_head)
        before, after = (book.unflatten(0, (-1, 10)) for book in selector.parameters(recurse=False))
        pairs = (before * selector.hidden_projection(hidden[:, :, 1:, None])) @ after.mT  # [q, c, 2, before, digit]
        second, third = (logits[:, :, 1:, None] + pairs).unbind(2)
        digits = logits[:, :, 0, :, None, None] + second[..., None] + third[:, :, None]
        smooth = self.wave_fc(hidden.flatten(2)) @ waves(torch.arange(VALUES, device=hidden.device)[:, None] / VALUES).T
        return torch.log_softmax(digits.flatten(-3) + smooth, -1)
