"""`VideoSpecDecoder`: checks what the caller asks for, and hands it to the engine."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from typing_extensions import Unpack

from parallelvlm.answer import Answer, OnProgress
from parallelvlm.chat import Chat
from parallelvlm.drafting.registry import open_draft_models
from parallelvlm.drafting.source import DraftSource, Load
from parallelvlm.engine.call import Call, check_on_progress, run, run_together
from parallelvlm.engine.core import Engine
from parallelvlm.engine.request import Request
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.locating.head import is_head_config, open_head
from parallelvlm.locating.locator import head_for, locate
from parallelvlm.locating.shapes import LocateKeywords, Location, ShapeOptions
from parallelvlm.models import Vlm
from parallelvlm.models.loading import Checkpoint, DeviceMap, choose_device, choose_dtype
from parallelvlm.models.template import Message, first_turn, next_turn
from parallelvlm.options import (
    DEFAULT_MODEL,
    PRECISIONS,
    AnswerKeywords,
    ChatKeywords,
    DecoderKeywords,
    DraftKeywords,
    DraftOptions,
    FrameOptions,
    GenerateKeywords,
    GenerationOptions,
    HubOptions,
    MemoryOptions,
    PretrainedKeywords,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
    WeightOptions,
    check_choice,
    check_text,
)
from parallelvlm.options.declaring import check_keywords
from parallelvlm.options.live import WatchKeywords, WatchOptions
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.options.tools import ToolOptions
from parallelvlm.prompts.frame_choice import FrameChooser, even_frames
from parallelvlm.prompts.history import History, read_history
from parallelvlm.prompts.messages import Conversation, with_defaults
from parallelvlm.prompts.scoring import FrameIndex, Scorers
from parallelvlm.prompts.selection import Selector
from parallelvlm.prompts.session import VideoSession
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.stream import Stream
from parallelvlm.system.timer import Timer
from parallelvlm.video import Video
from parallelvlm.video.load import AnyVideo

if TYPE_CHECKING:
    from parallelvlm.live.sources import AnySource
    from parallelvlm.live.watch import Live

Device = str | torch.device
Questions = list[str] | tuple[str, ...]


class RequestKeywords(GenerateKeywords, total=False):
    """All the arguments of `stream`."""

    video: AnyVideo | None
    question: str | None


class VideoSpecDecoder:
    """Answers questions about videos as the model's own `generate` would, only faster. docs/api.md is the reference.

    Calls from several threads run as one batch. A model that is passed in is left as it is.
    """

    _models: Mapping[str, Any] = {}  # the loaded draft models by drafter, and any shape head as "head"
    _scorers: Scorers | None = None
    _transcriber: Transcriber | None = None  # `with_drafter` shares it

    def __init__(
        self,
        model: Any,
        processor: Any,
        drafter: str = DraftOptions.drafter,
        draft_model: Any = None,
        keep_ratio: float = DraftOptions.keep_ratio,
        *,
        draft_device: Device | None = None,
        precision: str = "exact",
        **options: Unpack[DecoderKeywords],
    ) -> None:
        check_keywords(options, DecoderKeywords)
        drafting = DraftOptions.among({"drafter": drafter, "keep_ratio": keep_ratio, **options})
        memory = MemoryOptions.among(options)
        target = Vlm(model, processor, precision=precision)
        self._checkpoint = Checkpoint.of(target)
        loads = _open(DraftSource(self._checkpoint, draft_model, draft_device), drafter)
        self._start(target, loads, drafting, memory)

    def _start(self, target: Vlm, loads: Mapping[str, Load], options: DraftOptions, memory: MemoryOptions) -> None:
        target.adapters.state()  # refuses a target whose weights have changed, before a drafter reads them
        self._models = {**self._models, **{name: model for name, load in loads.items() if (model := load(target))}}
        head = self._models.get("head")
        self._engine = Engine(target, options, memory, self._models, head.taps if head else ())
        hub = self._checkpoint.repository.hub.at(None)
        self._scorers = self._scorers or Scorers(self.device, hub, partial(_open_index, self.device, hub))
        self._transcriber = self._transcriber or Transcriber(self.device, self._checkpoint.repository.hub)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | Checkpoint = DEFAULT_MODEL,
        drafter: str = DraftOptions.drafter,
        draft_model: Any = None,
        keep_ratio: float = DraftOptions.keep_ratio,
        device: Device = "auto",
        dtype: str | torch.dtype = "auto",
        *,
        draft_device: Device | None = None,
        device_map: DeviceMap = None,
        tensor_parallel: bool = False,
        precision: str = "exact",
        torch_dtype: str | torch.dtype | None = None,
        **options: Unpack[PretrainedKeywords],
    ) -> "VideoSpecDecoder":
        """Loads `model`, the hub id or the folder of a model or of an adapter."""
        check_keywords(options, PretrainedKeywords)
        if torch_dtype is not None and dtype != "auto":
            raise OptionError("torch_dtype is the older name of dtype; give only one of them")
        hub, weights = HubOptions.among(options), WeightOptions.among(options)
        if (device != "auto") + (device_map is not None) + bool(tensor_parallel) > 1:
            raise OptionError("give only one of device, device_map and tensor_parallel")
        drafting = DraftOptions.among({"drafter": drafter, "keep_ratio": keep_ratio, **options})
        memory = MemoryOptions.among(options)
        check_choice("precision", precision, PRECISIONS)
        place = choose_device(device)
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model, hub, weights)
        loads = _open(DraftSource(checkpoint, draft_model, draft_device), drafter)
        chosen = choose_dtype(torch_dtype or dtype, place, checkpoint.family.config)
        target = checkpoint.load(place, chosen, device_map, tensor_parallel, precision)
        decoder = cls.__new__(cls)
        decoder._checkpoint = checkpoint
        decoder._start(target, loads, drafting, memory)
        return decoder

    def with_drafter(
        self,
        drafter: str,
        draft_model: Any = None,
        *,
        keep_ratio: float | None = None,
        draft_device: Device | None = None,
        **options: Unpack[DraftKeywords],
    ) -> "VideoSpecDecoder":
        """Another decoder on the same weights. `keep_ratio`, `selector`, `draft_size` and `schedule` carry over."""
        check_keywords(options, DraftKeywords)
        engine = self._engine
        keep_ratio = engine.options.keep_ratio if keep_ratio is None else keep_ratio
        changed = replace(engine.options, drafter=drafter, keep_ratio=keep_ratio, **options)
        loads = _open(DraftSource(self._checkpoint, draft_model, draft_device), drafter, self._models)
        other = copy.copy(self)
        other._start(engine.target, loads, changed, engine.memory)
        return other

    @property
    def processor(self) -> Any:
        return self._engine.target.processor

    @property
    def device(self) -> torch.device:
        return self._engine.target.stack.device

    @property
    def precision(self) -> str:
        """The one in effect: `"fast"` stays `"exact"` where the 8-bit kernels do not serve."""
        return self._engine.target.precision

    @property
    def family(self) -> str:
        """The name of the model's family, such as "Qwen2.5-VL"."""
        return self._engine.target.family.name

    @property
    def context_length(self) -> int:
        """How many tokens a prompt and its answer can have together."""
        return self._engine.target.family.context

    @property
    def weight_bytes(self) -> int:
        """How much of the weights a decode step reads, which is what bounds its speed."""
        return self._engine.target.stack.step_bytes

    @overload
    def generate(
        self, video: AnyVideo | None = None, question: str | None = None, **options: Unpack[GenerateKeywords]
    ) -> Answer: ...
    @overload
    def generate(self, video: AnyVideo, question: Questions, **options: Unpack[GenerateKeywords]) -> list[Answer]: ...

    def generate(
        self,
        video: AnyVideo | None = None,
        question: str | Questions | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> Answer | list[Answer]:
        """Takes the arguments of `stream`. A list of questions gets independent answers, as one batch on one prefix."""
        answers = run(*self._calls({"video": video, "question": question, **options}))
        return answers if isinstance(question, list | tuple) else answers[0]

    @overload
    def generate_batch(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[RequestKeywords],
    ) -> list[Answer]: ...
    @overload
    def generate_batch(
        self, requests: Iterable[Mapping[str, Any]], *, return_exceptions: bool, **options: Unpack[RequestKeywords]
    ) -> list[Answer | Exception]: ...

    def generate_batch(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        return_exceptions: bool = False,
        **options: Unpack[RequestKeywords],
    ) -> Sequence[Answer | Exception]:
        """Answers in the order of `requests`. Each has the arguments of `stream`, and `options` are their defaults.

        With `return_exceptions`, a request that fails has its error in the place of its answer.
        """
        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            raise OptionError("requests must be a list of dicts, such as [dict(video=..., question=...)]")
        made: list[Call | Exception] = []
        for index, request in enumerate(requests):
            try:
                if not (isinstance(request, Mapping) and all(isinstance(name, str) for name in request)):
                    raise OptionError(f"it must be a dict of arguments by name; got {request!r:.60}")
                made.append(self._call(with_defaults(request, options)))
            except ParallelVLMError as error:
                if not return_exceptions:
                    raise type(error)(f"request {index}: {error}") from error
                made.append(error)
        answers = iter(run_together([call for call in made if isinstance(call, Call)], return_exceptions))
        return [next(answers) if isinstance(call, Call) else call for call in made]

    def stream(
        self, video: AnyVideo | None = None, question: str | None = None, **options: Unpack[GenerateKeywords]
    ) -> Stream:
        """The answer to a question about a video, or to `messages`, in pieces."""
        return Stream(self._call({"video": video, "question": question, **options}))

    def _call(self, arguments: Mapping[str, Any]) -> Call:
        if isinstance(arguments.get("question"), list | tuple):
            raise OptionError("question must be a string here; `generate` and `generate_batch` take several")
        return self._calls(arguments)[0]

    def _calls(self, arguments: Mapping[str, Any], variants: Sequence[Mapping[str, Any]] = ({},)) -> list[Call]:
        """Returns a call for each question and each variant of the options. All are validated before any starts."""
        check_keywords(arguments, RequestKeywords)
        selector = self._selector(arguments)
        frames, redundancy = (
            selector.scoring.applied_to(FrameOptions.among(arguments)),
            RedundancyOptions.among(arguments),
        )
        prompting, speech = PromptOptions.among(arguments), SpeechOptions.among(arguments)
        check_on_progress(on_progress := arguments.get("on_progress"))
        generation = [GenerationOptions.among({**arguments, **variant}) for variant in variants]
        video, question, system = arguments.get("video"), arguments.get("question"), prompting.system
        tools, timer = ToolOptions.among(arguments), Timer()
        if arguments.get("messages") is not None:
            if not (video is None and question is None and system is None):
                raise OptionError("give either messages, or a video, a question and a system prompt")
            conversation = Conversation.of(arguments["messages"], frames, speech)
            prompts = [conversation.messages]
            if conversation.is_continued and (tools.is_required or any(each.is_constrained for each in generation)):
                problem = "json_schema, choices and a required tool call hold for a whole answer"
                raise OptionError(f"{problem}, so the last message cannot be the assistant's")
        else:
            if question is None and (video is None or isinstance(video, list)):
                raise OptionError("give a video and a question, or messages=[...]")
            questions: Sequence[Any] = question if isinstance(question, list | tuple) else [question]
            for each in questions:
                check_text("question", each)
            conversation = Conversation.about(video, frames, speech)
            prompts = [first_turn(each, system) for each in questions]
        conversation = replace(conversation, selector=selector, tools=tools)
        longest = max(prompts, key=lambda prompt: len(str(prompt)), default=first_turn("?", system))
        with timer.span("target", "read"):
            hear = partial(transcriber_of(self).transcript, on_progress=on_progress, salt=prompting.cache_salt)
            session = VideoSession(self._engine, conversation, redundancy, longest, prompting, hear)
            if len(prompts) > 1:
                session.load()
        return [
            call
            for at, prompt in enumerate(prompts)
            for call in session.about(prompt).calls(prompt, generation, Timer() if at else timer, on_progress)
        ]

    def _selector(self, arguments: Mapping[str, Any]) -> Selector:
        cache, scoring = self._engine.prefixes.recent, ScoringOptions.among(arguments)
        return Selector(cache, arguments.get("cache_salt"), self._scorers, scoring, arguments.get("on_progress"))

    def chat(self, video: AnyVideo, *, history: History | None = None, **options: Unpack[ChatKeywords]) -> Chat:
        """Starts a conversation, or resumes the one in `history`."""
        return self._chat(video, history, options, None)

    def prepare(
        self,
        video: AnyVideo,
        *,
        history: History | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[ChatKeywords],
    ) -> Chat:
        """`chat`, with the video encoded and prefilled now. Any call on the same frames then starts at once."""
        check_on_progress(on_progress)
        chat = self._chat(video, history, options, on_progress)
        chat.prepare(on_progress)
        return chat

    def _chat(
        self, video: AnyVideo, history: History | None, options: ChatKeywords, on_progress: OnProgress | None
    ) -> Chat:
        check_keywords(options, ChatKeywords)
        turns = read_history(history or (), self._engine.target)
        selector = self._selector({**options, "on_progress": on_progress})
        frames = selector.scoring.applied_to(FrameOptions.among(options))
        conversation = replace(Conversation.about(video, frames, SpeechOptions.among(options)), selector=selector)
        prompting = PromptOptions.among(options)
        prompt = next_turn(turns, "?", prompting.system)
        hear = partial(transcriber_of(self).transcript, on_progress=on_progress, salt=prompting.cache_salt)
        session = VideoSession(self._engine, conversation, RedundancyOptions.among(options), prompt, prompting, hear)
        session.load()
        return Chat(session, turns)

    def watch(self, source: "AnySource | None", **options: Unpack[WatchKeywords]) -> "Live":
        """Keeps the newest frames of a camera, a stream or a recording prefilled. With None, the caller pushes them."""
        from parallelvlm.live.watch import Live  # it needs PyAV

        check_keywords(options, WatchKeywords)
        return Live(self._engine, source, WatchOptions.among(options), PromptOptions.among(options))

    def locate(
        self, video: AnyVideo, query: str, shape: str = ShapeOptions.shape, **options: Unpack[LocateKeywords]
    ) -> Location:
        """The box or the path of what `query` names. `one_pass` is lossy; docs/locating.md is the reference."""
        check_keywords(options, LocateKeywords)
        check_text("query", query)
        wanted = ShapeOptions.among({"shape": shape, **options})
        frames, prompting = FrameOptions.among(options), PromptOptions.among(options)
        if not frames.is_even:
            raise OptionError(f'locate takes only even frames, and select is "{frames.select}"')
        if head := head_for(self._models.get("head"), wanted):
            frames = frames.with_default_count(head.num_frames)
        elif not isinstance(video, Video | list | tuple):  # a box is of the last frame, which a model's rule may skip
            frames = frames.with_default_count(even_frames(self.device.type))
        timer = Timer()
        with timer.span("target", "read"):
            prompt = first_turn(query, prompting.system)
            session = VideoSession(
                self._engine, Conversation.about(video, frames), RedundancyOptions(), prompt, prompting
            )
            session.load()  # the head's request and the target's must be about the same frames
        session.hold_prefix()
        return locate(session, query, wanted, head, timer, options.get("on_progress"))

    def generate_from_inputs(
        self, inputs: Mapping[str, Any], *, video_pruning_rate: float | None = None, **options: Unpack[AnswerKeywords]
    ) -> Answer:
        """Stands in for `model.generate(**inputs)` on one prompt. Nothing is reused from other calls."""
        return run(self._call_from_inputs(inputs, video_pruning_rate, options))[0]

    def stream_from_inputs(
        self, inputs: Mapping[str, Any], *, video_pruning_rate: float | None = None, **options: Unpack[AnswerKeywords]
    ) -> Stream:
        """`generate_from_inputs`, in pieces."""
        return Stream(self._call_from_inputs(inputs, video_pruning_rate, options))

    def _call_from_inputs(self, inputs: Mapping[str, Any], pruning_rate: float | None, options: AnswerKeywords) -> Call:
        check_keywords(options, AnswerKeywords)
        generation, redundancy = GenerationOptions.among(options), RedundancyOptions(video_pruning_rate=pruning_rate)
        timer = Timer()
        ids, layout = self._engine.target.lay_out_inputs(inputs)
        if redundancy.video_pruning_rate and not layout.grid:
            raise OptionError("video_pruning_rate needs a prompt with exactly one video, and no image")
        sampler = self._engine.sampler(ids, generation)
        request = Request(layout, ids, sampler, sampler, timer, None, redundancy)
        return Call(self._engine, request, options.get("on_progress"))


def _open(source: DraftSource, drafter: str, loaded: Collection[str] = ()) -> dict[str, Load]:
    """A shape head is given as `draft_model` too. It serves `locate`, beside any drafter."""
    if is_head_config(source.settings):
        return {"head": open_head(source)} | open_draft_models(replace(source, model=None), drafter, loaded)
    return open_draft_models(source, drafter, loaded)


def _open_index(device: torch.device, hub: HubOptions, folder: str) -> FrameIndex:
    from parallelvlm.index.video_index import VideoIndex

    return VideoIndex(folder, device=device, create=False, **asdict(hub))


def chooser_of(decoder: VideoSpecDecoder, prompt: Sequence[Message] = (), **options: Any) -> FrameChooser:
    """A frame chooser for the server and the demo, which need the frames before they ask. `options` are `stream`'s."""
    template = decoder._engine.target.template.given(PromptOptions.among(options))
    return FrameChooser(template, decoder.device.type, decoder._selector(options).asked(prompt))


def transcriber_of(decoder: VideoSpecDecoder) -> Transcriber:
    assert decoder._transcriber
    return decoder._transcriber


def streams_of(decoder: VideoSpecDecoder, variants: Sequence[Mapping[str, Any]], **options: Any) -> list[Stream]:
    """Several answers to one prompt, whose media are read and held once. A variant has generation options."""
    return [Stream(call) for call in decoder._calls(options, variants)]
