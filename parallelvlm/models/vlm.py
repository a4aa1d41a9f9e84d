"""A video LLM taken apart for the engine: template, vision tower and text stack."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from parallelvlm import ops
from parallelvlm.backends import cpu_backend, text_stack
from parallelvlm.errors import OptionError
from parallelvlm.models.families import Inputs, family_of, unsupported
from parallelvlm.models.footage import Footage, Reel, lay_out
from parallelvlm.models.template import Template
from parallelvlm.packing import Packer
from parallelvlm.placement import Ranks, Turns, device_of
from parallelvlm.prompt import TEXT, Prompt
from parallelvlm.stats import Monitor
from parallelvlm.video import Video, VideoFile
from parallelvlm.vision.tower import Tower

# A CPU is fastest when one frame's activations stay in its cache; a GPU needs several to be kept busy.
FRAMES_AT_ONCE = {"cpu": 1, "other": 8}
INPUT_NAMES = {
    *("input_ids", "attention_mask", "mm_token_type_ids", "pixel_values", "pixel_values_videos"),
    *("pixel_attention_mask", "image_sizes", "image_sizes_videos", "batch_num_images"),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
}


class Vlm:
    """If the model is `ours`, its weights are freed as they are packed, and it ends up in `dtype`."""

    def __init__(self, model: Any, processor: Any, *, ours: bool = False, dtype: torch.dtype | None = None) -> None:
        if not hasattr(model, "get_decoder"):
            raise OptionError(f"expected a loaded model, not {type(model).__name__}; from_pretrained takes a name")
        self.family = family_of(model.config)
        if not hasattr(model, "lm_head"):
            raise unsupported(f"{type(model).__name__}, which has no language-model head,")
        if not hasattr(processor, "video_processor"):
            raise OptionError(f"expected the model's processor (from AutoProcessor), not {type(processor).__name__}")
        self.name = str(model.name_or_path)
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.template = Template(processor, self.family)
        self.ranks, self.turns = Ranks(model.tp_size or 1), Turns(model)

        embedding = model.get_input_embeddings()
        loaded_as = embedding.weight.dtype
        backend = cpu_backend(device_of(embedding), dtype or loaded_as)
        packer = Packer(backend, model, ours) if backend else None
        self.stack = text_stack(model.get_decoder(), model.lm_head, self.family.axes, packer, self.ranks)
        self.tower = Tower(model, packer)
        if packer and dtype and dtype != loaded_as:  # what was not packed; the shadow shares these parameters
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)

    def footage(self, video: Video | VideoFile, question: str, system: str | None) -> Footage:
        ids, inputs = self.template.opening(video, question, system)
        return lay_out(self.family, self.tower.model, torch.tensor(ids), inputs, Reel(video, self.processor))

    def footage_from_inputs(self, given: Inputs) -> Footage:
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
        footage: Footage,
        monitor: Monitor,
        on_frames: Callable[[int, int], None],
        keep: Tensor | None = None,
        lane: str = "target",
    ) -> Prompt:
        """The prompt with its frames encoded. With `keep` [rows], only those rows, and only their frames."""
        visual = footage.frames != TEXT
        shown = footage.frames[visual if keep is None else visual & keep].unique().tolist()
        step = FRAMES_AT_ONCE["cpu" if self.stack.device.type == "cpu" else "other"]
        batches = [shown[first : first + step] for first in range(0, len(shown), step)]
        embeddings, among_visual = self.stack.embed(footage.ids), visual.cumsum(0) - 1
        closing_rows = footage.placeholders[~visual[footage.placeholders]]
        deepstack: list[Tensor] = []

        on_frames(0, footage.pictures)
        with closing(_read_ahead(footage, batches, monitor)) as pieces:
            for batch in batches:
                with monitor.span(lane, "read"):
                    pixels = next(pieces)
                with monitor.span(lane, "vision"):
                    rows = torch.isin(footage.frames, torch.tensor(batch)).nonzero()[:, 0]
                    filled = torch.cat([rows, closing_rows]) if footage.grid else torch.arange(len(visual))
                    embeddings[filled], features = self.tower(footage.ids[filled], pixels)
                    deepstack = deepstack or [part.new_empty(footage.visual_tokens, part.shape[1]) for part in features]
                    for whole, part in zip(deepstack, features, strict=True):
                        whole[among_visual[rows]] = part
                    ops.synchronize(self.stack.device)
                on_frames(min((batch[-1] + 1) * self.family.pictures_per_frame, footage.pictures), footage.pictures)
        prompt = Prompt(footage.ids, embeddings, footage.positions, footage.frames, deepstack)
        return prompt if keep is None else prompt.select(keep)


def _read_ahead(footage: Footage, batches: list[list[int]], monitor: Monitor) -> Generator[Inputs, None, None]:
    """Reads and preprocesses each batch of frames while the one before it is encoded."""

    def read(batch: list[int]) -> Inputs:
        with monitor.span("reader", "read"):
            return footage.pixels(batch)

    with ThreadPoolExecutor(1, "parallelvlm-reader") as reader:
        upcoming = reader.submit(read, batches[0])
        for batch in batches[1:]:
            pixels, upcoming = upcoming.result(), reader.submit(read, batch)
            yield pixels
        yield upcoming.result()
