"""What differs between the supported model families: how a video is cut into frames, and how rows are placed."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BaseVideoProcessor
from transformers.image_utils import SizeDict

from parallelvlm.errors import ParallelVLMError

Inputs = Mapping[str, Any]  # a processor's output, or the visual part of one


class Family:
    """The defaults suit a family whose frames are encoded one by one, at one size, with one rotary axis."""

    name: str
    pixel_names: tuple[str, ...]  # the inputs that hold a video, each [1, frames, ...]
    shape_names: tuple[str, ...] = ()  # the inputs that positions depend on, with an entry for each video or image
    axes = 1
    pictures_per_frame = 1
    closing_rows = 0  # placeholders after the last frame that show no picture
    size_shapes_prompt = False
    times_are_positions = False  # the model learns when a frame is from its rotary position, and not from text

    def __init__(self, config: Any) -> None:
        self.config = config
        self.video_id: int = getattr(config, "video_token_id", None) or config.image_token_id
        self.placeholder_ids = sorted({self.video_id, config.image_token_id})

    @property
    def geometry(self) -> tuple[int, ...]:
        """Two models of a family can share preprocessed frames if this is equal."""
        return self.config.vision_config.image_size, self.config.vision_config.patch_size

    def room_after(self, prompt_tokens: int) -> int:
        """How many tokens the context has left. Raises if it has none."""
        context = int(self.config.get_text_config().max_position_embeddings)
        if prompt_tokens >= context:
            problem = f"the prompt has {prompt_tokens} tokens and the model's context holds {context}"
            raise ParallelVLMError(f"{problem}; use fewer frames or less text")
        return context - prompt_tokens

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        """Frames, and tokens down and across each; None unless the inputs hold exactly one video."""
        raise NotImplementedError

    def in_one_row(self, inputs: Inputs) -> Inputs:
        """A processor's output for one prompt, in the form that `grid` and `slice` take."""
        return inputs

    def slice(self, inputs: Inputs, frames: list[int]) -> Inputs:
        return {name: inputs[name][:, frames] for name in self.pixel_names if name in inputs}

    def pictures_of(self, frame: int, count: int) -> range:
        """Which of a video's `count` pictures make up a frame."""
        return range(count)[frame * self.pictures_per_frame : (frame + 1) * self.pictures_per_frame]

    def model_size(self, inputs: Inputs) -> tuple[int, int]:
        """The height and width at which the tower takes the pictures of the video in `inputs`."""
        return self.geometry[0], self.geometry[0]

    def resize(self, processor: Any, pictures: Tensor, size: tuple[int, int]) -> Tensor:
        """The processor's first step, on uint8 [count, 3, height, width]. `size` is `model_size`."""
        videos = processor.video_processor
        if not videos.do_resize:
            return pictures
        return torch.as_tensor(videos.resize(pictures, size=SizeDict(**dict(videos.size)), resample=videos.resample))

    def preprocess(self, processor: Any, pictures: Tensor) -> Inputs:
        """The processor's other steps, on resized pictures."""
        pictures = torch.cat([pictures, *[pictures[-1:]] * (-len(pictures) % self.pictures_per_frame)])
        videos = processor.video_processor
        return dict(videos(videos=[pictures], do_resize=False, do_sample_frames=False, return_tensors="pt"))

    def token_types(self, ids: Tensor) -> Inputs:
        return {}

    def joined(self, parts: Sequence[Inputs]) -> Inputs:
        """What `positions` needs of the processor's outputs, for media that it was given one by one."""
        given = {name: [torch.as_tensor(part[name]) for part in parts if name in part] for name in self.shape_names}
        return {name: torch.cat(values) for name, values in given.items() if values}

    def positions(self, model: Any, ids: Tensor, inputs: Inputs) -> Tensor:
        return torch.arange(len(ids))[None]


class SmolVlm(Family):
    name = "SmolVLM2"
    pixel_names = ("pixel_values", "pixel_attention_mask")

    @property
    def geometry(self) -> tuple[int, ...]:
        return *super().geometry, self.config.scale_factor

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


class LlavaOneVision(Family):
    name = "LLaVA-OneVision"
    pixel_names = ("pixel_values_videos",)
    closing_rows = 1  # a learnt newline

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" in inputs or len(inputs.get("pixel_values_videos", ())) != 1:
            return None
        size, patch = self.geometry
        side = math.ceil(size // patch / 2)
        return inputs["pixel_values_videos"].shape[1], side, side


class Qwen(Family):
    """A frame here is a pair of pictures, and its size depends on the video's size and length."""

    shape_names = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
    axes = 3
    size_shapes_prompt = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.pictures_per_frame = config.vision_config.temporal_patch_size

    @property
    def geometry(self) -> tuple[int, ...]:
        vision = self.config.vision_config
        return vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size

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


class Qwen25Vl(Qwen):
    name = "Qwen2.5-VL"
    times_are_positions = True


class Qwen3Vl(Qwen):
    name = "Qwen3-VL"


FAMILIES: dict[str, type[Family]] = {
    "llava_onevision": LlavaOneVision,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "smolvlm": SmolVlm,
}


def unsupported(architecture: object) -> ParallelVLMError:
    names = ", ".join(family.name for family in FAMILIES.values())
    return ParallelVLMError(f"the architecture {architecture} is not supported; these are: {names}")


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise unsupported(config.model_type)
    text = config.get_text_config()
    if text.model_type not in ("llama", "qwen2", "qwen2_5_vl_text", "qwen3_vl_text"):
        raise unsupported(f"{config.model_type} on {text.model_type}")
    if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        raise ParallelVLMError("use_sliding_window is not supported")
    if (rope := text.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ParallelVLMError(f"rope_type={rope} is not supported: its angles depend on how many rows run at once")
    return FAMILIES[config.model_type](config)
