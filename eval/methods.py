"""Stock transformers and a decoder, as functions from the same inputs to a timed answer."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import CompileConfig

from parallelvlm import Answer, Video, VideoSpecDecoder
from parallelvlm.answer import Span
from parallelvlm.models.expansion import video_metadata
from parallelvlm.runtime import ops
from parallelvlm.runtime.prompt import shared_prefix

Inputs = Mapping[str, Any]
SPARE_ROWS = 32  # of a static cache, so that a slightly longer prompt is not compiled anew


@dataclass(frozen=True)
class TimedAnswer:
    token_ids: list[int]
    first_token_seconds: float
    decode_seconds: float
    passes: int
    drafter: str | None = None
    gaps: list[float] = field(default_factory=list)
    timeline: list[Span] = field(default_factory=list)
    first_tokens: int = 1  # with its own speculation, stock's first pass may give several
    lossy: tuple[str, ...] = ()

    @classmethod
    def of(cls, answer: Answer) -> "TimedAnswer":
        stats = answer.stats
        times = (stats.first_token_seconds, stats.decode_seconds)
        passes = stats.target_passes
        return cls(answer.token_ids, *times, passes, stats.drafter, answer.gaps, answer.timeline, lossy=stats.lossy)

    @property
    def decoded(self) -> int:
        """The tokens of `decode_seconds`."""
        return len(self.token_ids) - self.first_tokens

    @property
    def total_seconds(self) -> float:
        return self.first_token_seconds + self.decode_seconds


Method = Callable[[Inputs, int], TimedAnswer]  # the second argument is max_new_tokens


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each pass's tokens."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def stock_inputs(processor: Any, video: Video, question: str, **variables: Any) -> Inputs:
    if len(video) == 1 and getattr(processor.video_processor, "temporal_patch_size", 1) == 2:  # it takes pairs
        video = Video(video.frames.repeat(2, 0), video.timestamps * 2, video.duration)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}]
    inputs: Inputs = processor(
        text=[processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)],
        videos=[[video.frames]],
        video_metadata=[video_metadata(video.timestamps, video.duration)],
        do_sample_frames=False,
        return_tensors="pt",
    )
    return inputs


def run_stock(model: Any, inputs: Inputs, max_new_tokens: int, **options: Any) -> TimedAnswer:
    watch = _Stopwatch()
    moved = {name: value.to(model.device) for name, value in inputs.items()}
    options = {"do_sample": False} | options
    with ops.without_cudnn_attention:
        out = model.generate(**moved, max_new_tokens=max_new_tokens, use_cache=True, streamer=watch, **options)
    began, _, *passes = watch.times
    return TimedAnswer(
        out[0, inputs["input_ids"].shape[1] :].tolist(),
        passes[0] - began,
        passes[-1] - passes[0],
        len(passes) - 1,
        first_tokens=watch.counts[1],
    )


class CompiledStock:
    """transformers' compiled decoding on a static cache. Each size of cache is compiled first, outside the timing."""

    def __init__(self, model: Any) -> None:
        config: Any = CompileConfig() if model.device.type == "cuda" else CompileConfig(mode="default")
        config._compile_all_devices = True  # noqa: SLF001 - its only switch for a CPU
        self._run = partial(run_stock, model, cache_implementation="static", compile_config=config)
        self._rows = 0

    def __call__(self, inputs: Inputs, max_new_tokens: int) -> TimedAnswer:
        if (rows := inputs["input_ids"].shape[1] + max_new_tokens) > self._rows:
            self._rows = rows + SPARE_ROWS
            text = {name: inputs[name][:, -2:] for name in ("input_ids", "attention_mask")}
            self._run(text, 3, min_new_tokens=3, max_cache_len=self._rows)
        return self._run(inputs, max_new_tokens, max_cache_len=self._rows)


def run_decoder(decoder: VideoSpecDecoder, inputs: Inputs, max_new_tokens: int, **options: Any) -> TimedAnswer:
    return TimedAnswer.of(
        decoder.generate_from_inputs(inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
    )


def first_difference(ids: list[int], others: list[int], gaps: list[float]) -> dict[str, Any] | None:
    """Where two answers part, and how close the call was there by the `gaps` of either."""
    if ids == others:
        return None
    index = shared_prefix(ids, others)
    return {"index": index, "gap": gaps[index] if index < len(gaps) else None}
