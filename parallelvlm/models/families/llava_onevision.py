"""LLaVA-OneVision."""

import math
from collections.abc import Sequence
from typing import Any

from transformers.image_processing_utils import select_best_resolution

from parallelvlm.models.families.base import Family, ImageForm, Inputs
from parallelvlm.video.limits import Size, fitted


class LlavaOneVision(Family):
    name = "LLaVA-OneVision"
    text_types = ("llama", "qwen2")
    hub_name, small_sizes = "llava-hf/llava-onevision-qwen2-{}-ov-hf", (("7b", "0.5b"), ("72b", "7b"))
    renamed = (
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model", "model.language_model"),
        (r"^(?=vision_tower|multi_modal_projector)", "model."),
    )
    shortened = (("vision_tower.vision_model.", "vision_tower."),)
    visual_inputs = ("pixel_values", "image_sizes", "batch_num_images", "pixel_values_videos", "image_sizes_videos")
    pixel_names = ("pixel_values_videos",)
    closing_rows = 1  # a learnt newline
    tiles_only_lone_images = True

    def frame_tokens(self, size: Size) -> int:
        return self._side**2

    @property
    def _side(self) -> int:
        """The side of a frame, in tokens."""
        size, patch = self.geometry
        return math.ceil(size // patch / 2)

    def image_form(self, processor: Any, size: Size, max_pixels: int) -> ImageForm:
        """The tower gets an overview of a lone image, and then the tiles of whichever grid suits its size."""
        tile, grids = self.frame_pixels, processor.image_processor.image_grid_pinpoints
        while tile + math.prod(select_best_resolution(size, grids)) > max_pixels:
            if max_pixels < 2 * tile or math.prod(size) < tile / 2:
                return ImageForm(size, as_video=True)
            size = fitted(size, int(0.9 * math.prod(size)))
        return ImageForm(size)

    def split_images(self, inputs: Inputs, tokens: Sequence[int]) -> list[Inputs]:
        """Each keeps the count of all, from which the model knows that it has no tiles."""
        images = zip(inputs["pixel_values"].split(1), inputs["image_sizes"].split(1), strict=True)
        count = inputs["batch_num_images"]
        return [{"pixel_values": pixels, "image_sizes": size, "batch_num_images": count} for pixels, size in images]

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" in inputs or len(inputs.get("pixel_values_videos", ())) != 1:
            return None
        return inputs["pixel_values_videos"].shape[1], self._side, self._side
