"""Qwen2.5-VL. Its model card's script samples and scales a video with qwen-vl-utils, and not with the processor."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from parallelvlm.models.families.base import layer_flops
from parallelvlm.models.families.qwen import Qwen
from parallelvlm.models.video_shape import VideoShape
from parallelvlm.video.frames import Rule
from parallelvlm.vision.spec import TowerSpec

FPS, FEWEST_FRAMES, MOST_FRAMES = 2, 4, 768


def _sample(count: int, rate: Fraction) -> Sequence[int]:
    wanted = min(max(count / float(rate) * FPS, FEWEST_FRAMES), MOST_FRAMES, count)
    whole_pairs = int(wanted // 2 * 2)
    return torch.linspace(0, count - 1, max(whole_pairs, 1)).round().long().tolist()


class Qwen25Vl(Qwen):
    name = "Qwen2.5-VL"
    text_types = ("qwen2_5_vl_text",)
    hub_name, small_sizes = "Qwen/Qwen2.5-VL-{}-Instruct", (("7B", "3B"), ("32B", "7B"), ("72B", "7B"))
    renamed = ((r"^visual", "model.visual"), (r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."))
    tower = TowerSpec(
        block="Qwen2_5_VLVisionBlock",
        norms=("norm1", "norm2"),
        attention="attn",
        qkv=("qkv",),
        output="proj",
        up=("gate_proj", "up_proj"),
        down="down_proj",
        activation="act_fn",
        windowed_attention="Qwen2_5_VLVisionAttention",
        can_overflow=True,
    )
    times_are_positions = True

    def tower_flops(self, frame_tokens: int) -> float:
        """Most layers attend only within small windows."""
        vision = self.config.vision_config
        patches = frame_tokens * vision.spatial_merge_size**2
        mean_keys = patches * len(vision.fullatt_block_indexes) / vision.depth
        each = layer_flops(vision.hidden_size, vision.intermediate_size, patches, mean_keys, mlp_matrices=3)
        return float(vision.depth * each)

    def sampling_rule(self, processor: Any) -> Rule:
        return _sample

    def as_sampled(self, shape: VideoShape, seconds: float, max_pixels: int | None) -> VideoShape:
        """The frames share a budget of pixels, and each stands for an equal part of the time."""
        count, size = len(shape.timestamps), self.within_pixels(shape, None, max_pixels, None).size
        return VideoShape([number * seconds / count for number in range(count)], shape.duration, size)

    def as_uneven(self, shape: VideoShape, offsets: Sequence[float]) -> VideoShape:
        """Even times that put the last frame at its true place, so that the text after it gets its place too."""
        each = self.pictures_per_frame
        if len(of_frames := tuple(offsets[::each])) == 1:
            return shape
        gap = of_frames[-1] / (len(of_frames) - 1) / each
        return shape._replace(timestamps=[number * gap for number in range(len(offsets))], offsets=of_frames)

    def placed_in_time(self, positions: Tensor, rows: Tensor, offsets: Sequence[float]) -> Tensor:
        first, last = positions[0, rows[0]], positions[0, rows[-1]]
        steps = (torch.tensor(offsets, dtype=torch.float64) * self.config.vision_config.tokens_per_second).long()
        placed = positions.clone()
        placed[0, rows] = (first + steps).clamp(max=last).repeat_interleave(len(rows) // len(offsets))
        return placed

    def coordinate_extents(self, grid: tuple[int, int, int]) -> tuple[int, int]:
        """It writes pixels of the resized frame."""
        return grid[2] * self.token_side, grid[1] * self.token_side
