"""A video LLM taken apart for the engine: template, vision tower and text stack."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parallelvlm.errors import OptionError
from parallelvlm.models.encoding import encode_frames
from parallelvlm.models.families import Inputs, family_of, unsupported
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.models.layout import PromptLayout, lay_out
from parallelvlm.models.template import Template
from parallelvlm.options import PRECISIONS, check_choice
from parallelvlm.runtime.backends import packer_for, text_stack
from parallelvlm.runtime.hooks import Hooks
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.placement import ModelLock, Ranks, device_of
from parallelvlm.runtime.prompt import TEXT, Prompt
from parallelvlm.stats import Monitor
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.limits import Size
from parallelvlm.vision.tower import Tower

INPUT_NAMES = {
    *("input_ids", "attention_mask", "mm_token_type_ids", "pixel_values", "pixel_values_videos"),
    *("pixel_attention_mask", "image_sizes", "image_sizes_videos", "batch_num_images"),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
}


class Vlm:
    """If the model is `ours`, its weights are freed as they are packed, and it computes in `dtype`."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        ours: bool = False,
        dtype: torch.dtype | None = None,
        precision: str = "exact",
    ) -> None:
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
        self.template, self.hooks = Template(processor, self.family), Hooks(model)
        self.ranks, self.turns = Ranks(model.tp_size or 1), ModelLock(model)

        embedding = model.get_input_embeddings()
        packer = packer_for(model, device_of(embedding), dtype or embedding.weight.dtype, ours, precision)
        self.precision = "fast" if packer and packer.int8 else "exact"  # the one in effect
        self.stack = text_stack(model.get_decoder(), model.lm_head, self.family.axes, packer, self.ranks)
        self.tower = Tower(model, packer)
        if packer and ours:  # a layer that could not be packed gets float32 activations too
            model.get_decoder().layers.float()

    @property
    def lossy(self) -> tuple[str, ...]:
        return ("precision",) if self.precision == "fast" else ()

    def frame_source(self, video: Video | VideoFile) -> FrameSource:
        inputs = self.template.opening(video, "?", None)[1] if self.family.size_shapes_prompt else {}
        return FrameSource(video, self.family, self.processor, self.family.model_size(inputs))

    def layout(
        self, video: Video | VideoFile | FrameSource, question: str, system: str | None, size: Size | None = None
    ) -> PromptLayout:
        source = video if isinstance(video, FrameSource) else self.frame_source(video)
        ids, inputs = self.template.opening(source, question, system, size)
        return lay_out(self.family, self.tower.model, torch.tensor(ids), inputs, source)

    def layout_of_some(
        self, source: FrameSource, frames: Sequence[int], question: str, system: str | None
    ) -> PromptLayout:
        """Only these frames, which for Qwen are pairs of pictures, at their times and their size in the whole video."""
        layout = self.layout(source.some(frames), question, system, source.model_size)
        if not self.family.times_are_positions:
            return layout
        whole = self.layout(source, question, system)  # its processor spaces frames evenly
        return replace(layout, positions=whole.positions[:, torch.isin(whole.frames, torch.tensor([TEXT, *frames]))])

    def layout_from_inputs(self, given: Inputs) -> PromptLayout:
        if not hasattr(given, "keys") or not isinstance(given.get("input_ids"), Tensor):
            raise OptionError("inputs must be the processor's output with return_tensors='pt'")
        inputs = {name: value for name, value in given.items() if value is not None and name != "video_metadata"}
        if unknown := sorted(inputs.keys() - INPUT_NAMES):
            raise OptionError(f"the input {unknown[0]} is not supported")
        if "video_grid_thw" in inputs and "pixel_values_videos" not in inputs:
            raise OptionError("the inputs have video_grid_thw but no pixel_values_videos")
        if inputs["input_ids"].shape[:-1] != (1,):
            raise OptionError(f"inputs must hold one prompt; input_ids is {list(inputs['input_ids'].shape)}")
        for name in inputs.keys() - {"pixel_values", "pixel_values_videos", "pixel_attention_mask"}:
            inputs[name] = inputs[name].cpu() if isinstance(inputs[name], Tensor) else inputs[name]
        if (mask := inputs.pop("attention_mask", None)) is not None:  # padding changes nothing, so it goes
            for name in inputs.keys() & {"input_ids", "mm_token_type_ids"}:
                inputs[name] = inputs[name][:, mask[0].bool()]
        ids = inputs.pop("input_ids")[0]
        if not len(ids) or not 0 <= ids.min() <= ids.max() < self.stack.vocabulary:
            raise OptionError(f"input_ids must be one or more ids below {self.stack.vocabulary}")
        return lay_out(self.family, self.tower.model, ids, inputs)

    def encode(
        self,
        layout: PromptLayout,
        monitor: Monitor,
        on_frames: Callable[[int, int], None],
        keep: Tensor | None = None,
        lane: str = "target",
        cache: LruCache | None = None,
    ) -> Prompt:
        """The prompt with its frames encoded. With `keep` [rows], only those rows, and only their frames."""
        if keep is not None:
            layout, keep = layout.unpruned_rows(keep)
        visual = layout.frames != TEXT
        shown = layout.frames[visual if keep is None else visual & keep].unique().tolist()
        prompt = encode_frames(self.tower, layout, self.stack.embed(layout.ids), shown, cache, monitor, lane, on_frames)
        return prompt if keep is None else prompt.select(keep)
