"""What a model family has to say: what its layers are, how a video is cut into frames, and how rows are placed."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from parallelvlm.errors import OptionError, PromptTooLong
from parallelvlm.models.video_shape import VideoShape
from parallelvlm.runtime.specs import Attention, DecoderSpec, Experts, GatedDelta, GatedMlp, LayerSpec, RmsNorm
from parallelvlm.video.frames import Rule
from parallelvlm.video.limits import Size
from parallelvlm.vision.spec import SIGLIP

Inputs = Mapping[str, Any]  # a processor's output, or the visual part of one
TEXT_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids")


class ImageForm(NamedTuple):
    """How to give an image to the processor."""

    size: Size  # to scale it to first
    arguments: Mapping[str, Any] = {}
    as_video: bool = False  # of one frame


def layer_flops(width: int, mlp_width: int, rows: int, keys: float, mlp_matrices: int) -> float:
    """The arithmetic of one transformer layer, in which each row attends to `keys` others."""
    weights = 4 * width**2 + mlp_matrices * width * mlp_width
    return float(2 * rows * (weights + 2 * keys * width))


def processors_rule(video_processor: Any, **options: Any) -> Rule:
    def rule(count: int, rate: Fraction) -> Sequence[int]:
        metadata = VideoMetadata(count, float(rate), duration=float(count / rate))
        return list(video_processor.sample_frames(metadata, **options))

    return rule


class Family:
    """The defaults suit a family with Llama's layers, whose frames are encoded one by one and at one size."""

    name: str  # families with the same name can draft for each other
    text_types: Sequence[str]  # the model types that its language model may have
    hub_name: str  # with a place for the size
    small_sizes: Sequence[tuple[str, str]] = ()  # each size that has a small drafter, with that drafter's
    tower = SIGLIP
    visual_inputs: Sequence[str]  # all that its processor gives for videos and images
    pixel_names: tuple[str, ...]  # the inputs that hold a video, each [1, frames, ...]
    shape_names: tuple[str, ...] = ()  # the inputs that positions depend on, with an entry for each video or image
    renamed: tuple[tuple[str, str], ...] = ()  # patterns of module names before transformers 4.52, and today's names
    shortened: Sequence[tuple[str, str]] = ()  # parts of those names, and what some releases have in their place
    media_opener = ""  # a token before a placeholder, which the processor needs to see with it
    end_of_turn = ""  # a token that ends an answer even if the checkpoint does not list it among its end tokens
    mixer_names: Sequence[str] = ("self_attn",)  # what a layer may call its attention, or whatever it has in its place
    wide_vectors: tuple[str, ...] = ()  # the endings of tensors in its layers that 16-bit checkpoints keep in float32
    axes = 1
    pictures_per_frame = 1
    closing_rows = 0  # placeholders after the last frame that show no picture
    tiles_only_lone_images = False  # so an image's visual tokens depend on whether it has company
    size_shapes_prompt = False
    times_are_positions = False  # the model learns when a frame is from its rotary position, and not from text
    has_mtp = False  # its checkpoints carry a layer for multi-token prediction, as drafting/eagle/mtp.py reads it
    trained_to_locate = False  # its released models were taught boxes, in Qwen's JSON. None was taught paths

    def __init__(self, config: Any) -> None:
        self.config = config
        self.video_id: int = getattr(config, "video_token_id", None) or config.image_token_id
        self.placeholder_ids = sorted({self.video_id, config.image_token_id})

    def decoder(self, model: Any) -> DecoderSpec:
        text = model.get_decoder()
        layers = [self.layer(layer) for layer in text.layers]
        return DecoderSpec(text, text.embed_tokens, text.rotary_emb, self.axes, layers, text.norm, model.lm_head)

    def layer(self, layer: Any) -> LayerSpec:
        mixer_norm, mlp_norm = self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm)
        return LayerSpec(layer, mixer_norm, self.mixer(layer), mlp_norm, self.mlp(layer.mlp))

    def norm(self, norm: Any) -> RmsNorm:
        return RmsNorm(norm, self.config.get_text_config().rms_norm_eps)

    def mixer(self, layer: Any) -> Attention | GatedDelta:
        attention = layer.self_attn
        projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        return Attention(attention, *projections, attention.head_dim, attention.num_key_value_groups, attention.scaling)

    def mlp(self, mlp: Any) -> GatedMlp | Experts:
        """A module of a caller's own need not have these parts, since it runs as itself."""
        gate, up, activation, down = (
            getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "act_fn", "down_proj")
        )
        return GatedMlp(mlp, gate, up, activation, down, getattr(down, "in_features", self.active_mlp_width))

    def experts(self, mlp: Any) -> Experts:
        chosen = self.config.get_text_config().num_experts_per_tok
        router, routed = getattr(mlp, "gate", None), getattr(mlp, "experts", None)
        return Experts(mlp, router, routed, getattr(routed, "act_fn", None), chosen, self.active_mlp_width)

    @property
    def geometry(self) -> tuple[int, ...]:
        """Two models of a family can share preprocessed frames if this is equal."""
        return self.config.vision_config.image_size, self.config.vision_config.patch_size

    @property
    def context(self) -> int:
        return int(self.config.get_text_config().max_position_embeddings)

    def room_after(self, prompt_tokens: int, is_part: bool = False) -> int:
        """How many tokens the context has left after a prompt, or a part of one. Raises if it has none."""
        if prompt_tokens >= self.context:
            count = f"at least {prompt_tokens}" if is_part else prompt_tokens
            problem = f"the prompt has {count} tokens and the model's context holds {self.context}"
            raise PromptTooLong(f"{problem}; use fewer frames or less text")
        return self.context - prompt_tokens

    @property
    def frame_pixels(self) -> int:
        """The pixels of one frame of video in the tower. An image at low detail gets no more."""
        return self.geometry[0] ** 2

    def frame_tokens(self, size: Size) -> int:
        """The visual tokens of one frame, whose `model_size` is `size`."""
        raise NotImplementedError

    def tower_flops(self, frame_tokens: int) -> float:
        """Roughly, for one frame of that many visual tokens."""
        vision = self.config.vision_config
        patches = (vision.image_size // vision.patch_size) ** 2
        each = layer_flops(vision.hidden_size, vision.intermediate_size, patches, keys=patches, mlp_matrices=2)
        return float(vision.num_hidden_layers * each)

    def prefill_flops(self, tokens: int) -> float:
        """Roughly, for a prompt of this length."""
        text = self.config.get_text_config()
        each = layer_flops(text.hidden_size, self.active_mlp_width, tokens, self.mean_keys(tokens), mlp_matrices=3)
        return float(text.num_hidden_layers * each)

    @property
    def active_mlp_width(self) -> int:
        """The inner width of the MLPs that one token goes through in a layer of the language model."""
        return int(self.config.get_text_config().intermediate_size)

    def mean_keys(self, tokens: int) -> float:
        """How many keys a row of such a prompt attends to, on average over its rows and the layers."""
        return tokens / 2

    def sampling_rule(self, processor: Any) -> Rule | None:
        """How the model card's script chooses a video's frames, if it has a rule."""
        return None

    def rule_at(self, videos: Any, fps: float) -> Rule:
        """How a video processor samples at this rate."""
        return processors_rule(videos, fps=fps)

    def as_sampled(self, shape: VideoShape, seconds: float, max_pixels: int | None) -> VideoShape:
        """What that script tells the processor of the frames that it took from `seconds` of video."""
        return shape

    def within_pixels(self, shape: VideoShape, least: int | None, most: int | None, total: int | None) -> VideoShape:
        """Under `min_pixels`, `max_pixels` and `total_pixels`. They mean nothing where all frames get one size."""
        return shape

    def enlarging(self, processor: Any, form: ImageForm, min_pixels: int) -> ImageForm:
        """The same for an image's `min_pixels`."""
        return form

    def as_uneven(self, shape: VideoShape, offsets: Sequence[float]) -> VideoShape:
        """What to tell the processor of unevenly spaced pictures, which are `offsets` seconds into their stretch."""
        return shape

    def placed_in_time(self, positions: Tensor, rows: Tensor, offsets: Sequence[float]) -> Tensor:
        """A prompt's positions with a video's `rows` at their true times, if `as_uneven` gave it `offsets`."""
        raise NotImplementedError

    def scale_sampled(self, pictures: Tensor, size: Size) -> Tensor:
        """How it scales them, uint8 [count, 3, height, width], if one of the rules above changed their size."""
        raise NotImplementedError

    def least_useful_pixels(self, processor: Any) -> int:
        """To save tokens, frames are scaled down this far before any is left out."""
        return self.frame_pixels

    def blank(self, *shape: int) -> Tensor:
        """Pixels from which the processor can work out a prompt. One that reads them needs them on the CPU."""
        return torch.empty(shape, dtype=torch.uint8, device="meta")

    def image_form(self, processor: Any, size: Size, max_pixels: int) -> ImageForm:
        """The form in which the tower gets at most `max_pixels` of an image, or else the least that it can take."""
        raise NotImplementedError

    def split_images(self, inputs: Inputs, tokens: Sequence[int]) -> list[Inputs]:
        """Each image's part of the processor's output for several, which have these numbers of placeholders."""
        raise NotImplementedError

    def check_inputs(self, inputs: Inputs) -> None:
        """Refuses a caller's own processor output if the model could not use all of it."""
        if unknown := sorted(inputs.keys() - {*TEXT_INPUTS, *self.visual_inputs}):
            raise OptionError(f"the input {unknown[0]} is not supported")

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

    def coordinate_extents(self, grid: tuple[int, int, int]) -> tuple[int, int]:
        """The numbers that stand for a frame's width and its height when the model writes a shape."""
        return 1000, 1000

    def token_types(self, ids: Tensor) -> Inputs:
        return {}

    def joined(self, parts: Sequence[Inputs]) -> Inputs:
        """What `positions` needs of the processor's outputs, for media that it was given one by one."""
        given = {name: [torch.as_tensor(part[name]) for part in parts if name in part] for name in self.shape_names}
        return {name: torch.cat(values) for name, values in given.items() if values}

    def positions(self, model: Any, ids: Tensor, inputs: Inputs) -> Tensor:
        return torch.arange(len(ids))[None]
