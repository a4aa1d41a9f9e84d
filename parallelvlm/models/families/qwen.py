"""What Qwen's families have in common."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, resize
from transformers import BaseVideoProcessor
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from parallelvlm.errors import OptionError
from parallelvlm.models.families.base import Family, ImageForm, Inputs, layer_flops
from parallelvlm.models.video_shape import VideoShape
from parallelvlm.options import LOW_DETAIL_PIXELS
from parallelvlm.video.limits import Size

FEWEST_TOKENS, MOST_TOKENS = 128, 768  # of a frame, in Qwen's own scripts
TOTAL_TOKENS = 24_576  # of a video, as in the releases of qwen-vl-utils that came with Qwen2.5-VL


class Qwen(Family):
    """A frame here is a pair of pictures, and its size depends on the video's size and length."""

    shape_names = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
    visual_inputs = ("pixel_values", "pixel_values_videos", *shape_names)
    axes = 3
    size_shapes_prompt = True
    trained_to_locate = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.pictures_per_frame = config.vision_config.temporal_patch_size

    @property
    def geometry(self) -> tuple[int, ...]:
        vision = self.config.vision_config
        return vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size

    @property
    def token_side(self) -> int:
        """The side of the square that one visual token shows, in pixels."""
        patch, merge, _ = self.geometry
        return patch * merge

    @property
    def frame_pixels(self) -> int:
        return LOW_DETAIL_PIXELS

    def frame_tokens(self, size: Size) -> int:
        return size[0] * size[1] // self.token_side**2

    def tower_flops(self, frame_tokens: int) -> float:
        vision = self.config.vision_config
        patches = frame_tokens * vision.spatial_merge_size**2
        each = layer_flops(vision.hidden_size, vision.intermediate_size, patches, keys=patches, mlp_matrices=2)
        return float(vision.depth * each)

    def least_useful_pixels(self, processor: Any) -> int:
        """A checkpoint that is set up for small frames gets the same range below its largest."""
        largest = min(processor.video_processor.size["longest_edge"], MOST_TOKENS * self.token_side**2)
        return int(largest * FEWEST_TOKENS // MOST_TOKENS)

    def image_form(self, processor: Any, size: Size, max_pixels: int) -> ImageForm:
        bounds = processor.image_processor.size
        as_strip = (max_pixels / self.token_side) ** 2 * min(size) / max(size)  # no side gets less than one token
        least, most = bounds["shortest_edge"], int(min(bounds["longest_edge"], max_pixels, max(as_strip, 1)))
        least = least if 2 * least <= most else 1  # enlarging rounds both sides up, which could pass the limit
        return ImageForm(size, {"size": {"shortest_edge": least, "longest_edge": most}})

    def enlarging(self, processor: Any, form: ImageForm, min_pixels: int) -> ImageForm:
        most = form.arguments["size"]["longest_edge"] if form.arguments else None
        most = most or max(processor.image_processor.size["longest_edge"], min_pixels)
        return form._replace(arguments={"size": {"shortest_edge": min(min_pixels, most), "longest_edge": most}})

    def within_pixels(self, shape: VideoShape, least: int | None, most: int | None, total: int | None) -> VideoShape:
        """Sizes the frames as qwen-vl-utils does: they share the total, and a pair of pictures counts once."""
        token = self.token_side**2
        fitting = self.context * token * self.pictures_per_frame // len(shape.timestamps)  # no larger frames could fit
        floor = min(least, fitting) if least else FEWEST_TOKENS * token
        share = (total or TOTAL_TOKENS * token) / len(shape.timestamps) * self.pictures_per_frame
        ceiling = max(min(MOST_TOKENS * token, share), int(floor * 1.05))
        if most and most < ceiling:  # enlarging rounds both sides up, which could pass it
            floor, ceiling = (floor if (1 if least else 2) * floor <= most else 1), most
        with suppress(ValueError):  # too narrow, for which the processor has an error
            return shape._replace(size=smart_resize(*shape.size, self.token_side, floor, ceiling))  # type: ignore[arg-type]
        return shape

    def scale_sampled(self, pictures: Tensor, size: Size) -> Tensor:
        scaled: Tensor = resize(pictures, list(size), InterpolationMode.BICUBIC, antialias=True)
        return scaled

    def split_images(self, inputs: Inputs, tokens: Sequence[int]) -> list[Inputs]:
        grids = inputs["image_grid_thw"]
        patches = inputs["pixel_values"].split(grids.prod(1).tolist())
        return [{"pixel_values": own, "image_grid_thw": grid[None]} for own, grid in zip(patches, grids, strict=True)]

    def check_inputs(self, inputs: Inputs) -> None:
        super().check_inputs(inputs)
        if "video_grid_thw" in inputs and "pixel_values_videos" not in inputs:
            raise OptionError("the inputs have video_grid_thw but no pixel_values_videos")

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" in inputs or len(inputs.get("video_grid_thw", ())) != 1:
            return None
        frames, down, across = inputs["video_grid_thw"][0].tolist()
        return frames, down // self.geometry[1], across // self.geometry[1]

    def slice(self, inputs: Inputs, frames: list[int]) -> Inputs:
        total, down, across = inputs["video_grid_thw"][0].tolist()
        patches = inputs["pixel_values_videos"].unflatten(0, (total, -1))[frames].flatten(0, 1)
        return {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([[len(frames), down, across]])}

    def resize(self, processor: Any, pictures: Tensor, size: tuple[int, int]) -> Tensor:
        videos = processor.video_processor
        if not videos.do_resize:
            return pictures
        return BaseVideoProcessor.resize(videos, pictures, SizeDict(*size), resample=videos.resample)

    def model_size(self, inputs: Inputs) -> tuple[int, int]:
        height, width = (inputs["video_grid_thw"][0, 1:] * self.geometry[0]).tolist()
        return height, width

    def token_types(self, ids: Tensor) -> Inputs:
        return {"mm_token_type_ids": (2 * (ids == self.video_id) + (ids == self.config.image_token_id))[None]}

    def positions(self, model: Any, ids: Tensor, inputs: Inputs) -> Tensor:
        given = {name: inputs[name] for name in ("mm_token_type_ids", *self.shape_names) if name in inputs}
        if "image_grid_thw" in given or "video_grid_thw" in given:
            if "mm_token_type_ids" in given:
                return torch.as_tensor(model.get_rope_index(ids[None], **given)[0][:, 0])
            warnings.warn("the inputs lack mm_token_type_ids, so frames get the positions of text", stacklevel=2)
        return super().positions(model, ids, inputs)
