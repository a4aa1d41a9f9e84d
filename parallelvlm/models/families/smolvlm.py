"""SmolVLM2."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from parallelvlm.models.families.base import Family, ImageForm, Inputs, processors_rule
from parallelvlm.options import MAX_FRAMES
from parallelvlm.video.frames import Rule
from parallelvlm.video.limits import Size
from parallelvlm.vision.spec import SIGLIP


class SmolVlm(Family):
    name = "SmolVLM2"
    text_types = ("llama", "qwen2")
    hub_name, small_sizes = "HuggingFaceTB/SmolVLM2-{}-Video-Instruct", (("500M", "256M"),)
    tower = replace(SIGLIP, block="SmolVLMEncoderLayer")
    visual_inputs = pixel_names = ("pixel_values", "pixel_attention_mask")

    @property
    def geometry(self) -> tuple[int, ...]:
        return *super().geometry, self.config.scale_factor

    def frame_tokens(self, size: Size) -> int:
        side, patch, scale = self.geometry
        return (side // patch // scale) ** 2

    def sampling_rule(self, processor: Any) -> Rule | None:
        videos = processor.video_processor
        return processors_rule(videos) if videos.fps and videos.num_frames else None

    def rule_at(self, videos: Any, fps: float) -> Rule:
        """Its processor's `num_frames` is a bound on what the rate gives."""
        return processors_rule(videos, fps=fps, num_frames=videos.num_frames or MAX_FRAMES)

    def image_form(self, processor: Any, size: Size, max_pixels: int) -> ImageForm:
        """The processor scales every image to one longer side, even a thumbnail, and cuts tiles beside an overview."""
        images = processor.image_processor
        tile, longest = images.max_image_size["longest_edge"], images.size["longest_edge"]
        for along in range(math.ceil(longest / tile), 1, -1):
            across = math.ceil((along * tile * min(size) / max(size) + 1) / tile)  # it rounds a side up to an even one
            if (1 + along * min(across, along)) * tile**2 <= max_pixels:
                return ImageForm(size, {"size": {"longest_edge": min(along * tile, longest)}})
        return ImageForm(size, {"do_image_splitting": False})

    def split_images(self, inputs: Inputs, tokens: Sequence[int]) -> list[Inputs]:
        """Each tile is a frame."""
        each = self.frame_tokens(self.model_size(inputs))
        edges = accumulate((count // each for count in tokens), initial=0)
        return [self.slice(inputs, list(range(first, stop))) for first, stop in pairwise(edges)]

    def in_one_row(self, inputs: Inputs) -> Inputs:
        """The model sees one run of pictures, whichever video they are of. It skips blank ones, which are padding."""
        if len(inputs.get("pixel_values", ())) < 2:
            return inputs
        real = inputs["pixel_values"].flatten(2).any(2)
        return {**inputs, **{name: inputs[name][real][None] for name in self.pixel_names if name in inputs}}

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" not in inputs:
            return None
        size, patch, scale = self.geometry
        return inputs["pixel_values"].shape[1], size // patch // scale, size // patch // scale
