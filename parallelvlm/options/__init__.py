"""What a caller can set, checked once at the edge. This module imports nothing slow.

An option is a field of one of these classes. Its check, its flag, its field in the server and its place in a run's
settings all come from that field. A type checker cannot read a field as a keyword, so the `TypedDict` below each class
repeats the name and the type.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict

from parallelvlm.answer import OnProgress
from parallelvlm.errors import OptionError
from parallelvlm.options.declaring import (
    SWITCH,
    TIME,
    Kind,
    Options,
    check_json_object,
    check_type,
    instance_of,
    integer,
    number,
    one_of,
    option,
    parse_json,
    seconds,
)
from parallelvlm.options.declaring import check_choice as check_choice
from parallelvlm.options.declaring import check_integer as check_integer
from parallelvlm.options.declaring import check_number as check_number
from parallelvlm.options.declaring import check_text as check_text
from parallelvlm.options.generation import ANSWER_TOKENS as ANSWER_TOKENS
from parallelvlm.options.generation import THINKING_TOKENS as THINKING_TOKENS
from parallelvlm.options.generation import GenerationKeywords
from parallelvlm.options.generation import GenerationOptions as GenerationOptions
from parallelvlm.options.processor import MAX_ENLARGED, check_processor_settings
from parallelvlm.options.speech import SpeechKeywords
from parallelvlm.options.tools import ToolKeywords

QUESTION = "Describe this video in detail."
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
FRAME_EMBEDDER = "google/siglip-base-patch16-224"
TEXT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# The registry of drafters: each one's class in `parallelvlm.drafting`, which is imported only when it is needed.
DRAFTER_CLASSES = {
    "block": "block.drafter:BlockDrafter",
    "eagle": "eagle.drafter:EagleDrafter",
    "mtp": "eagle.drafter:MtpDrafter",
    "lookup": "lookup:LookupDrafter",
    "quantized": "quantized:QuantizedDrafter",
    "self": "itself:SelfDrafter",
    "small": "small:SmallDrafter",
}
DRAFTERS = ("auto", "none", *DRAFTER_CLASSES)
PREFILL_CACHE_MB = 2048
SELECTORS = ("uv", "attention", "even")
SCHEDULES = ("auto", "sequential", "overlapped")
DTYPES = ("auto", "float32", "bfloat16", "float16")
PRECISIONS = ("exact", "fast")
WEIGHT_BITS = {"int8": 8, "int4": 4}
READERS = ("pyav", "decord")
SELECTIONS = ("even", "changes", "question")
MAX_DRAFT_SIZE = 63  # with the anchor, 64 rows
MAX_FRAMES = 16_384
MAX_HITS = 1_000  # of one search
LOW_DETAIL_PIXELS = 512 * 512  # what OpenAI's detail "low" stands for


@dataclass(frozen=True)
class FrameOptions(Options):
    """Which frames of a video to read, `num_frames` in all or `fps` a second from `start` to `end`, and how."""

    num_frames: int | None = option(
        integer(1, MAX_FRAMES), "evenly spaced (default: as the model samples them)", served=True
    )
    fps: float | None = option(number(), "frames a second, in place of --num-frames", served=True)
    start: float | str | None = option(TIME, "seconds, or a time such as 1:30", served=True)
    end: float | str | None = option(TIME, served=True)
    max_pixels: int | None = option(integer(1), "scale larger frames down to this many", served=True)
    reader: str = option(one_of(READERS), "decord gives published benchmarks' frames", default="pyav")
    max_visual_tokens: int | None = option(  # of the whole prompt
        integer(1), "lower the frames' size, and then their number, to this", served=True
    )
    select: str | None = option(
        one_of(SELECTIONS),
        "which frames to take (default: even; in ask and chat, changes for a long video)",
        served=True,
    )
    min_pixels: int | None = option(integer(1, MAX_ENLARGED), "for Qwen: enlarge smaller frames to this", served=True)
    total_pixels: int | None = option(integer(1, 2**40), "for Qwen: what a video's frames share", served=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_pixels or 0) > (self.max_pixels or math.inf):
            raise OptionError(f"min_pixels ({self.min_pixels}) is more than max_pixels ({self.max_pixels})")
        if self.reader == "decord" and not self.is_even:
            raise OptionError(f'reader="decord" gives only even frames, and select is "{self.select}"')
        start, end = self.time_range
        if start >= end:
            raise OptionError(f"start ({self.start or 0}) must come before end ({self.end})")

    @property
    def time_range(self) -> tuple[float, float]:
        """`start` and `end` in seconds."""
        start = 0.0 if self.start is None else seconds("start", self.start)
        return start, math.inf if self.end is None else seconds("end", self.end)

    @property
    def sets_count(self) -> bool:
        return bool(self.num_frames or self.fps)

    @property
    def is_even(self) -> bool:
        return self.select in (None, "even")

    def check_one_count(self) -> None:
        """Only a list of frames takes both, since its `fps` is the rate at which they were taken."""
        if self.num_frames and self.fps:
            raise OptionError("give num_frames or fps, not both")

    def with_default_count(self, count: int) -> "FrameOptions":
        return self if self.sets_count else replace(self, num_frames=count)


class LoadVideoKeywords(TypedDict, total=False):
    """The frame options that need no model. `load_video` also takes `num_frames`, as its second argument."""

    fps: float | None
    start: float | str | None
    end: float | str | None
    max_pixels: int | None
    reader: str


class FrameKeywords(LoadVideoKeywords, total=False):
    num_frames: int | None
    max_visual_tokens: int | None
    select: str | None
    min_pixels: int | None
    total_pixels: int | None


def _check_index(name: str, value: object) -> None:
    if not hasattr(value, "frame_scores"):
        check_type(name, value, str | os.PathLike, "a VideoIndex or its folder")


@dataclass(frozen=True)
class ScoringOptions(Options):
    """Where `select="question"` gets its scores."""

    index: Any = option(Kind(_check_index, {"metavar": "FOLDER"}), "select by the question, from this index")
    frame_model: str | os.PathLike[str] | None = option(
        instance_of(str | os.PathLike, "a hub id or a folder", metavar="MODEL"),
        f"the SigLIP with which --select question scans a video (default: {FRAME_EMBEDDER})",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index is not None and self.frame_model is not None:
            raise OptionError("an index has its own frame_model; give only one of the two")

    def applied_to(self, frames: FrameOptions) -> FrameOptions:
        """An index implies `select="question"`."""
        if self.index is not None and frames.select not in (None, "question"):
            raise OptionError(f'index is for select="question", and select is "{frames.select}"')
        return frames if self.index is None else replace(frames, select="question")


class ScoringKeywords(TypedDict, total=False):
    index: Any
    frame_model: str | os.PathLike[str] | None


@dataclass(frozen=True)
class RedundancyOptions(Options):
    """What the model is not shown of a video that repeats itself. Both are lossy."""

    skip_static: bool = option(SWITCH, "skip a frame that is nearly the one before it", default=False)
    video_pruning_rate: float | None = option(number(zero=True), "drop this share of the visual tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.video_pruning_rate or 0) >= 1:
            raise OptionError(f"video_pruning_rate must be below 1; got {self.video_pruning_rate!r}")
        object.__setattr__(self, "video_pruning_rate", self.video_pruning_rate or None)

    @property
    def lossy(self) -> tuple[str, ...]:
        return tuple(each.name for each in fields(self) if getattr(self, each.name))


class RedundancyKeywords(TypedDict, total=False):
    skip_static: bool
    video_pruning_rate: float | None


def _check_system(name: str, value: object) -> None:
    if value != "":
        check_text(name, value)


@dataclass(frozen=True)
class PromptOptions(Options):
    """What holds for a whole conversation. Only prompts with the same `cache_salt` share any work."""

    system: str | None = option(Kind(_check_system, {"metavar": "TEXT"}), "a system prompt")
    cache_salt: str | None = option(Kind(check_text))
    chat_template_kwargs: dict[str, Any] | None = option(
        Kind(check_json_object, {"type": parse_json, "metavar": "JSON"}),
        """variables for the chat template, such as '{"enable_thinking": false}'""",
        served=True,
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        Kind(check_processor_settings, {"type": parse_json, "metavar": "JSON"}),
        """settings of the model's processor, such as '{"fps": 4}'""",
        served=True,
    )

    @property
    def scope(self) -> str | None:
        """Prompts can share encoded frames and prefills only if this is equal."""
        settings = self.mm_processor_kwargs
        return json.dumps([self.cache_salt, settings], sort_keys=True) if settings else self.cache_salt


class PromptKeywords(TypedDict, total=False):
    system: str | None
    cache_salt: str | None
    chat_template_kwargs: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None


@dataclass(frozen=True)
class DraftOptions(Options):
    """How to draft. These change the speed and never the answer."""

    drafter: str = option(one_of(DRAFTERS), default="auto")
    keep_ratio: float = option(number(1, zero=True), "share of visual tokens that the drafter sees", default=0.1)
    selector: str = option(one_of(SELECTORS), "how they are chosen", default="attention")
    draft_size: int | None = option(integer(1, MAX_DRAFT_SIZE), "tokens in a draft (default: from measured costs)")
    schedule: str = option(one_of(SCHEDULES), "whether drafting overlaps verifying", default="auto")


class DraftKeywords(TypedDict, total=False):
    """`drafter` and `keep_ratio` can be given by position, so the signatures have them."""

    selector: str
    draft_size: int | None
    schedule: str


@dataclass(frozen=True)
class MemoryOptions(Options):
    prefill_cache_mb: float | None = option(  # None is PREFILL_CACHE_MB, or one video
        number(zero=True), f"for what later requests may reuse (default: {PREFILL_CACHE_MB})"
    )
    batch_memory_mb: float | None = option(number(), "for running requests' KV caches (default: half of the free)")


class MemoryKeywords(TypedDict, total=False):
    prefill_cache_mb: float | None
    batch_memory_mb: float | None


@dataclass(frozen=True)
class HubOptions(Options):
    """transformers' arguments of the same names, which say where files come from."""

    revision: str | None = option(
        instance_of(str, "a branch, a tag or a commit", metavar="NAME"), "a branch, a tag or a commit of the model"
    )
    token: str | bool | None = option(
        instance_of(str | bool, "a string"),
        "for a private or gated model; HF_TOKEN does the same, and stays out of the process list",
        secret=True,
    )
    cache_dir: str | os.PathLike[str] | None = option(
        instance_of(str | os.PathLike, "a folder", metavar="DIR"), "where downloads are kept"
    )
    local_files_only: bool = option(SWITCH, "use the cache, and never ask the hub", default=False)

    def at(self, revision: str | None = None) -> "HubOptions":
        """The same options for another repository, which has revisions of its own."""
        return replace(self, revision=revision)


class HubKeywords(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool


def _check_quantization(name: str, value: object) -> None:
    if not hasattr(value, "quant_method"):
        check_type(name, value, dict, "one of transformers' configs or a dict")


@dataclass(frozen=True)
class WeightOptions(Options):
    """What is done to a model as it is loaded. The last two are transformers'."""

    adapter: str | os.PathLike[str] | None = option(
        instance_of(str | os.PathLike, "a hub id or a folder", metavar="LORA"),
        "the hub id or folder of an adapter to merge into it",
    )
    weights: str | None = option(one_of(tuple(WEIGHT_BITS)), "round the language model as it loads; this is lossy")
    attn_implementation: str | dict[str, str] | None = option(
        instance_of(str | dict, 'a name, such as "sdpa"', metavar="NAME"),
        "for the vision tower, such as sdpa or flash_attention_2",
    )
    quantization_config: Any = option(
        Kind(_check_quantization, {"type": parse_json, "metavar": "JSON"}), """such as '{"load_in_4bit": true}'"""
    )


class WeightKeywords(TypedDict, total=False):
    adapter: str | os.PathLike[str] | None
    weights: str | None
    attn_implementation: str | dict[str, str] | None
    quantization_config: Any


class DecoderKeywords(DraftKeywords, MemoryKeywords):
    """What any decoder is made with."""


class PretrainedKeywords(DecoderKeywords, HubKeywords, WeightKeywords):
    """What a decoder is loaded with."""


class ChatKeywords(FrameKeywords, ScoringKeywords, SpeechKeywords, RedundancyKeywords, PromptKeywords):
    """What a conversation is started with."""


class AnswerKeywords(GenerationKeywords, total=False):
    """What any call that answers in text takes."""

    on_progress: OnProgress | None


class GenerateKeywords(ChatKeywords, AnswerKeywords, ToolKeywords, total=False):
    """Both, for a call that starts a conversation and answers it."""

    messages: Sequence[Mapping[str, Any]] | None
