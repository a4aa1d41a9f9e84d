"""What comes back: the answer, its figures, and reports on the way."""

import json
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Stats:
    """The figures of one answer. docs/api.md defines each."""

    drafter: str
    schedule: str
    backend: str
    seed: int | None
    prompt_tokens: int
    reused_tokens: int
    visual_tokens: int
    kept_visual_tokens: int
    new_tokens: int
    target_passes: int
    drafted_tokens: int
    accepted_tokens: int
    read_seconds: float
    vision_seconds: float
    prefill_seconds: float
    first_token_seconds: float
    decode_seconds: float
    total_seconds: float
    encoded_frames: int = 0
    lossy: tuple[str, ...] = ()

    @property
    def tokens_per_pass(self) -> float:
        return (self.new_tokens - 1) / self.target_passes if self.target_passes else 0.0

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.target_passes else 0.0

    @property
    def draft_size(self) -> float:
        return self.drafted_tokens / self.target_passes if self.target_passes else 0.0

    def to_dict(self) -> dict[str, Any]:
        derived = ("tokens_per_pass", "tokens_per_second", "draft_size")
        return asdict(self) | {name: getattr(self, name) for name in derived}


class Span(NamedTuple):
    """A stretch of work, in seconds from the start of the call."""

    lane: str  # "reader", "target" or "drafter"
    name: str
    start: float
    end: float


class Cue(NamedTuple):
    """Words that are said in a video, with their times in seconds from its first frame."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Logprob:
    """One token's log-probability, from the raw logits: before any penalty, temperature or constraint."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, best first


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The call in OpenAI's form, which has the arguments as a string."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]  # the new tokens, any reasoning and EOS included
    finish_reason: str  # "stop", "length" or "cancelled"
    stats: Stats
    drafted: list[bool] = field(repr=False)  # for each token: a drafter proposed it
    gaps: list[float] = field(repr=False)  # for each token: its score less the runner-up's
    kept: list[list[list[bool]]] | None = field(repr=False)  # [frame][row][column]: pruning kept this patch
    timeline: list[Span] = field(repr=False)
    parsed: Any = None  # with `json_schema`, unless the answer was cut off
    probabilities: dict[str, float] | None = None  # with `choices`
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    frame_times: list[float] = field(default_factory=list, repr=False)  # in seconds, of the prompt's first video
    reasoning: str | None = field(default=None, repr=False)  # what a thinking model wrote before `text`
    transcript: list[Cue] = field(default_factory=list, repr=False)  # what the model was given of the first video's
    tool_calls: list[ToolCall] = field(default_factory=list)  # with `tools`; `text` has none of their notation

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """This answer as the assistant's message, to add to `messages`."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": [call.to_dict() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {name: own for name, own in optional.items() if own}


class Progress(NamedTuple):
    stage: str  # "speech" and "scan" count seconds, "vision" frames, "prefill" layers, and "decode" tokens
    done: int
    total: int


OnProgress = Callable[[Progress], object]
