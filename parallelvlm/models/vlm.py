"""A video LLM taken apart for the engine: template, vision tower and text stack."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from parallelvlm.errors import OptionError
from parallelvlm.models.encoding import Encoding, PromptEncoder
from parallelvlm.models.expansion import PromptImage
from parallelvlm.models.families import Inputs, family_of, unsupported
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.models.generation_config import with_end_of_turn
from parallelvlm.models.layout import Medium, PromptLayout
from parallelvlm.models.lora import unwrapped
from parallelvlm.models.template import Message, Template, first_turn, with_template
from parallelvlm.models.video_shape import VideoShape
from parallelvlm.options import PRECISIONS, check_choice
from parallelvlm.runtime.adapters import Adapters
from parallelvlm.runtime.backends import packer_for, text_stack
from parallelvlm.runtime.backends.cpu import PackedStack
from parallelvlm.runtime.hooks import Hooks
from parallelvlm.runtime.int4 import Int4Copy
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.placement import ModelLock, Ranks
from parallelvlm.runtime.prompt import TEXT
from parallelvlm.runtime.stack import TextStack, run_to_end
from parallelvlm.system.timer import Timer
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.limits import Size
from parallelvlm.vision.tower import Tower


class Vlm:
    """If it `owns_model`, the weights are freed as they are packed, and it computes in `dtype`.

    `adapter` names the one that was applied as it was loaded.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        owns_model: bool = False,
        dtype: torch.dtype | None = None,
        precision: str = "exact",
        adapter: str | None = None,
        weight_bits: int | None = None,
    ) -> None:
        model, processor, self.adapter = unwrapped(model), with_template(processor), adapter
        check_choice("precision", precision, PRECISIONS)
        if not hasattr(model, "get_decoder"):
            raise OptionError(f"expected a loaded model, not {type(model).__name__}; from_pretrained takes a name")
        self.family = family_of(model.config)
        if not hasattr(model, "lm_head"):
            raise unsupported(f"{type(model).__name__}, which has no language-model head,")
        if not hasattr(processor, "video_processor"):
            raise OptionError(f"expected the model's processor (from AutoProcessor), not {type(processor).__name__}")
        self.name = str(model.name_or_path)
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        if hasattr(model, "ct_decompress_hook"):  # compressed-tensors does this at the model's first call
            model.hf_quantizer.compressor.decompress_model(model)
        self.hooks, self.adapters = Hooks(model, self.family.mixer_names), Adapters(model)
        self.ranks, self.lock = Ranks(model.tp_size or 1), ModelLock(model)

        spec = self.family.decoder(model)
        self.template = Template(processor, self.family)
        packer = packer_for(model, spec, dtype or spec.embedding.weight.dtype, owns_model, precision, weight_bits)
        self.precision = "fast" if packer and packer.int8 else "exact"  # the one in effect
        self._is_rounded = bool(weight_bits)
        self._int8 = packer.int8 if packer else None
        self.stack = text_stack(spec, packer, self.ranks)
        self.int4 = Int4Copy(self.stack)
        self.tower = Tower(model, self.family.tower, packer)
        if packer and owns_model:  # a layer that could not be packed gets float32 activations too
            model.get_decoder().layers.float()

    @property
    def lossy(self) -> tuple[str, ...]:
        return ("precision",) * (self.precision == "fast") + ("weights",) * self._is_rounded

    @property
    def generation_config(self) -> GenerationConfig:
        return with_end_of_turn(self.model.generation_config, self.family, self.tokenizer)

    @cached_property
    def bulk_stack(self) -> TextStack:
        """The stack for large batches of training data.

        With precision="fast" it is a copy in 8 bits, made at first use.
        """
        if self._int8 and isinstance(self.stack, PackedStack):
            return run_to_end(self.stack.rounded(self._int8, 8))
        return self.stack

    def frame_source(
        self, video: Video | VideoFile, shape: VideoShape | None = None, template: Template | None = None
    ) -> FrameSource:
        """`shape` is what to tell the processor, if that is not the video's own. A `template` may have its settings."""
        shape, template = shape or VideoShape.of(video), template or self.template
        inputs = template.opening(shape, "?", None)[1] if self.family.size_shapes_prompt else {}
        return FrameSource(video, shape, self.family, template.processor, self.family.model_size(inputs))

    def lay_out(
        self,
        messages: Sequence[Message],
        videos: Sequence[FrameSource],
        images: Sequence[PromptImage] = (),
        size: Size | None = None,
        template: Template | None = None,
    ) -> tuple[list[int], PromptLayout]:
        """A conversation's ids, and where its videos and images are among them. A `template` may have variables."""
        family, expanded = self.family, (template or self.template).prompt(messages, videos, images, size)
        ids = torch.tensor(expanded.ids)
        placeholders, media = self._placeholders(ids), []
        for number, count in expanded.runs:
            rows, placeholders = placeholders[:count], placeholders[count:]
            if number < len(videos):
                media.append(Medium.of_video(family, rows, expanded.videos[number], videos[number]))
            else:
                inputs, is_alone = expanded.images[number - len(videos)]
                key = images[number - len(videos)].key, is_alone and family.tiles_only_lone_images
                media.append(Medium.of_inputs(family, rows, inputs, key))
        shapes = family.joined([*expanded.videos, *(image.inputs for image in expanded.images)])
        positions = family.positions(self.tower.model, ids, {**shapes, **family.token_types(ids)})
        for (number, _), medium in zip(expanded.runs, media, strict=True):
            if number < len(videos) and videos[number].offsets:
                positions = family.placed_in_time(positions, medium.rows, videos[number].offsets)
        return expanded.ids, PromptLayout.of(ids, positions, media)

    def lay_out_some(
        self, messages: Sequence[Message], source: FrameSource, frames: Sequence[int], template: Template | None = None
    ) -> tuple[list[int], PromptLayout]:
        """Only these frames, which for Qwen are pairs of pictures, at their times and their size in the whole video."""
        ids, layout = self.lay_out(messages, [source.some(frames)], (), source.model_size, template)
        if not self.family.times_are_positions:
            return ids, layout
        whole = self.lay_out(messages, [source], template=template)[1]  # its processor spaces frames evenly
        shown = torch.isin(whole.frames, torch.tensor([TEXT, *frames]))
        return ids, replace(layout, positions=whole.positions[:, shown])

    def layout(self, video: Video | FrameSource, question: str, system: str | None) -> PromptLayout:
        """The layout of one question about one video."""
        source = video if isinstance(video, FrameSource) else self.frame_source(video)
        return self.lay_out(first_turn(question, system), [source])[1]

    def _placeholders(self, ids: Tensor) -> Tensor:
        return torch.isin(ids, torch.tensor(self.family.placeholder_ids)).nonzero()[:, 0]

    def lay_out_inputs(self, given: Inputs) -> tuple[list[int], PromptLayout]:
        if not hasattr(given, "keys") or not isinstance(given.get("input_ids"), Tensor):
            raise OptionError("inputs must be the processor's output with return_tensors='pt'")
        inputs = {name: value for name, value in given.items() if value is not None and name != "video_metadata"}
        self.family.check_inputs(inputs)
        if inputs["input_ids"].shape[:-1] != (1,):
            raise OptionError(f"inputs must hold one prompt; input_ids is {list(inputs['input_ids'].shape)}")
        for name, value in inputs.items():
            if isinstance(value, Tensor) and not name.startswith("pixel_"):
                inputs[name] = value.cpu()
        if (mask := inputs.pop("attention_mask", None)) is not None:  # padding changes nothing, so it goes
            for name in inputs.keys() & {"input_ids", "mm_token_type_ids"}:
                inputs[name] = inputs[name][:, mask[0].bool()]
        ids = inputs.pop("input_ids")[0]
        if not len(ids) or not 0 <= ids.min() <= ids.max() < self.stack.vocabulary:
            raise OptionError(f"input_ids must be one or more ids below {self.stack.vocabulary}")
        has_pixels = any(name.startswith("pixel_values") for name in inputs)
        media = (
            [Medium.of_inputs(self.family, self._placeholders(ids), self.family.in_one_row(inputs))]
            if has_pixels
            else []
        )
        return ids.tolist(), PromptLayout.of(ids, self.family.positions(self.tower.model, ids, inputs), media)

    def encode(
        self,
        layout: PromptLayout,
        timer: Timer,
        keep: Tensor | None = None,
        lane: str = "target",
        cache: LruCache | None = None,
        others_wait: Callable[[], bool] = bool,
        start: int = 0,
    ) -> Encoding:
        """The prompt's rows from `start` on, which is inside no medium, with their media encoded in chunks.

        With `keep` [the layout's rows] it gives only those rows, and encodes only their frames.
        """
        layout, shown = layout.from_row(start), None
        if keep is not None:
            layout, keep = layout.unpruned_rows(keep[start:])
            shown = layout.frames[keep & (layout.frames != TEXT)].unique().tolist() if layout.grid else None
        encoder = PromptEncoder(self.tower, layout, self.stack.embed(layout.ids), cache, timer, lane, others_wait)
        prompt = yield from encoder.run(shown)
        return prompt if keep is None else prompt.select(keep)
