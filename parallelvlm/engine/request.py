"""A request: all that the engine knows of one answer."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from parallelvlm.answer import Progress
from parallelvlm.drafting import DeviceDraft, Draft, Listener
from parallelvlm.drafting.costs import RowBudget
from parallelvlm.drafting.policy import DraftPolicy
from parallelvlm.engine.accept import Picker, Verdict
from parallelvlm.engine.constraints import AfterThinking, Choices
from parallelvlm.engine.device_sampling import DeviceSampler
from parallelvlm.engine.prefix import Prefix, PrefixKey, Tail
from parallelvlm.engine.sampling import Sampler
from parallelvlm.models import PromptLayout
from parallelvlm.models.encoding import Pause
from parallelvlm.models.read_ahead import ReadAhead
from parallelvlm.models.tool_calls import Calling
from parallelvlm.options import RedundancyOptions
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.state import SequenceState
from parallelvlm.system.timer import Timer


class Proposer(Protocol):
    """Where drafts come from: a `DraftPolicy`, or a constraint that leaves no choice."""

    def propose(self, room: int, budget: RowBudget) -> Draft | DeviceDraft: ...
    def commit(self, tokens: Sequence[int], rows: int, seconds: float) -> None: ...


class Handling(NamedTuple):
    """How a request is run. None of this changes its tokens."""

    patience: float = 0.0  # for this many seconds, its prefill gives way to requests that have less
    frame_cache: LruCache | None = None  # in place of the engine's cache, which then keeps nothing of the request
    prediction: Sequence[int] = ()  # an answer that this one is likely to resemble, for the drafters


@dataclass(eq=False)
class Request:
    """A client fills in the first group of fields and submits it. It then only takes `events`, or cancels."""

    layout: PromptLayout
    ids: list[int]  # the layout's, and any text after them
    sampler: Sampler
    picker: Picker | None  # the sampler, or rules built on it; with None, the request ends after its prefill
    timer: Timer
    prefix_key: PrefixKey = None
    redundancy: RedundancyOptions = field(default_factory=RedundancyOptions)
    handling: Handling = field(default_factory=Handling)
    calling: Calling | None = None  # the tools that its answer may call
    proposer: Proposer | None = None  # the draft policy, unless one is given
    listeners: list[Listener] = field(default_factory=list)  # they see all the text after the prefix

    is_cancelled: bool = field(default=False, init=False)  # any thread may set this
    is_finished: bool = field(default=False, init=False)
    error: BaseException | None = field(default=None, init=False)
    events: deque[Progress | Verdict] = field(default_factory=deque, init=False)  # for the client to take, in order

    prefix: Prefix = field(init=False)  # from its submission on
    prefill: Generator[Pause, None, Tensor] | None = field(default=None, init=False)  # while under way
    reader: ReadAhead[Any] | None = field(default=None, init=False)  # while its prefill waits for frames
    waits_since: float = field(default=0.0, init=False)  # by its timer's clock
    state: SequenceState = field(init=False)  # these three from the start of its prefill on
    policy: DraftPolicy | None = field(default=None, init=False)
    reused: int = field(default=0, init=False)  # rows that a cache already had
    tail: Tail | None = field(default=None, init=False)  # what it leaves for later requests

    tokens: list[int] = field(default_factory=list, init=False)
    times: list[float] = field(default_factory=list, init=False)  # of each verdict, less the engine's idle time
    idle_before: float = field(default=0.0, init=False)  # the engine's idle time at the first verdict
    uncommitted: tuple[list[int], int, float] = field(init=False)  # the arguments of the proposer's next `commit`
    draft: Draft | DeviceDraft | None = field(default=None, init=False)  # proposed, and not yet verified
    device_sampler: DeviceSampler | None = field(default=None, init=False)

    @property
    def is_decoding(self) -> bool:
        return bool(self.tokens)

    @property
    def has_frames(self) -> bool:
        """Whether its videos and images are still to be encoded."""
        return bool(self.layout.end) and not self.prefix.built

    @property
    def read_seconds(self) -> float:
        """How long it has waited for frames in all, while it is waiting."""
        return self.timer.seconds("read") + self.timer.now() - self.waits_since

    @property
    def rows_to_prefill(self) -> int:
        """How many rows it has to prefill in all. Those that a cache had when its prefix was built do not count."""
        return self._text_rows if self.prefix.built else len(self.ids)

    @cached_property
    def _text_rows(self) -> int:
        if self.policy:
            return len(self.unwritten)
        assert self.prefix.built
        ids = self.prefix.built.layout.shorten(self.ids)
        return len(ids) - self.prefix.match(ids).length

    @property
    def choices(self) -> Choices | None:
        constraint = self.sampler.constraint
        inner = constraint.inner if isinstance(constraint, AfterThinking) else constraint
        return inner if isinstance(inner, Choices) else None

    def constraint_start(self, answer: Sequence[int]) -> int | None:
        """Where the schema or the choices begin in `answer`. None if there are none, or the model is still thinking."""
        constraint = self.sampler.constraint
        if isinstance(constraint, AfterThinking):
            return constraint.start(answer)
        return 0 if constraint else None

    @property
    def unwritten(self) -> list[int]:
        """During its prefill: the end of the prompt, which its state does not have yet."""
        return self.ids[self.state.length :]
