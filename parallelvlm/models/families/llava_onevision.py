"""LLaVA-OneVision."""

import math

from parallelvlm.models.families.base import Family, Inputs


class LlavaOneVision(Family):
    name = "LLaVA-OneVision"
    hub_name, small_sizes = "llava-hf/llava-onevision-qwen2-{}-ov-hf", (("7b", "0.5b"), ("72b", "7b"))
    renamed = (
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model", "model.language_model"),
        (r"^(?=vision_tower|multi_modal_projector)", "model."),
    )
    pixel_names = ("pixel_values_videos",)
    closing_rows = 1  # a learnt newline

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" in inputs or len(inputs.get("pixel_values_videos", ())) != 1:
            return None
        size, patch = self.geometry
        side = math.ceil(size // patch / 2)
        return inputs["pixel_values_videos"].shape[1], side, side
