"""What `parallelvlm ask --server` and `chat --server` send: the library's own arguments, with that command's defaults.

OpenAI's form has no place for token ids, progress, warnings or an answer's figures, so this route has one of its own.
"""

import io
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, Json

from parallelvlm import Cue, Progress, Stream
from parallelvlm.console.answer_json import answer_to_json
from parallelvlm.console.terminal import basis
from parallelvlm.decoder import chooser_of
from parallelvlm.options import (
    ANSWER_TOKENS,
    THINKING_TOKENS,
    FrameOptions,
    GenerationOptions,
    PromptOptions,
    RedundancyOptions,
)
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.prompts.frame_choice import ChosenVideo, FrameChooser
from parallelvlm.prompts.messages import MAX_MESSAGES, resolve_source
from parallelvlm.server.body import MAX_STOPS, Body, Stops
from parallelvlm.server.choice import Delta
from parallelvlm.server.completion import Completion, Work
from parallelvlm.server.errors import ApiError
from parallelvlm.server.fetch import Fetcher
from parallelvlm.server.forwarding import forwarded_warnings
from parallelvlm.server.parts import Part, Uuid
from parallelvlm.server.reply import Reply, event
from parallelvlm.speech import Transcript
from parallelvlm.video.source import Source

KINDS = (FrameOptions, RedundancyOptions, PromptOptions, GenerationOptions)
OPTIONS = {each.name for kind in KINDS for each in fields(kind)} - {"reader", "cache_salt", "stop_strings"}
Seconds = Annotated[float, Field(ge=0, le=1e9)]


class AskedVideo(Part):
    name: str = Field("the video", max_length=4096)  # for errors
    url: str = ""
    uuid: Uuid | None = None


class Subtitles(Part):
    """From a file that only the client has."""

    origin: str
    # They come as one string, since a long film has more cues than a body may have values.
    cues: Json[list[tuple[Seconds, Seconds, str]]]


class Turn(Part):
    """A message of a saved chat."""

    role: Literal["user", "assistant"]
    content: str
    reasoning_content: str | None = None
    token_ids: str | None = None  # with spaces between them, since a long chat has more than a body may have values

    @property
    def saved(self) -> dict[str, Any]:
        ids = [
            int(token) if token.isdecimal() and len(token) < 10 else None for token in (self.token_ids or "").split()
        ]
        return self.model_dump() | {"token_ids": ids or None}


class AskRequest(Body):
    video: AskedVideo
    question: str
    is_chat: bool = False
    history: list[Turn] = Field([], max_length=MAX_MESSAGES)
    options: dict[str, Any] = {}  # keywords of `generate`
    stop_strings: Stops = Field([], max_length=MAX_STOPS)
    transcript: Literal["auto", "subtitles", "none"] = "auto"
    subtitles: Subtitles | None = None
    language: str | None = Field(None, max_length=64)
    max_transcript_tokens: int | None = None

    def among(self, *kinds: Any) -> dict[str, Any]:
        names = {each.name for kind in kinds for each in fields(kind)}
        return {name: value for name, value in self.options.items() if name in names}


class AskReply:
    whole = None

    def __init__(self) -> None:
        self.select: str | None = None  # these two are set once the video has been read
        self.heard: Transcript | None = None

    def add(self, delta: Delta) -> list[str]:
        news: dict[str, Any] = {"reasoning": delta.reasoning, "text": delta.text}
        if delta.answer:
            news |= {"answer": answer_to_json(delta.answer), "basis": basis(delta.answer, self.select, self.heard)}
        return [event(news)]

    def ended(self, error: ApiError | None) -> list[str]:
        return [event(error.body)] if error else []


class AskCompletion(Completion[AskRequest]):
    _is_decoding = False

    def _parse(self, body: bytes) -> tuple[AskRequest, Reply]:
        request, self._own_reply = AskRequest.parse(body), AskReply()
        if unknown := sorted(request.options.keys() - OPTIONS):
            raise ApiError(400, f"the option {unknown[0]!r:.60} is not supported", "options", "unsupported_parameter")
        return request, self._own_reply

    async def _prepare(self, request: AskRequest) -> Work:
        service, scope = self._service, request.cache_scope(self._client)
        url = service.media_cache.url(request.video.url, request.video.uuid, ("video_url", scope), "video")
        place = await Fetcher(service.client, service.options).locate(url, "video")

        def streams() -> list[Stream]:
            with forwarded_warnings(lambda message: self._notify(event({"warning": message}))):
                file = resolve_source("video", place)
                if isinstance(file, io.BytesIO):
                    file.name = request.video.name
                return [self._stream(request, Source(file, is_fixed=True), scope)]

        return Work("videos", streams)

    def _stream(self, request: AskRequest, source: Source, scope: str | None) -> Stream:
        decoder, limits, reply = self._service.decoder, self._service.options, self._own_reply
        prompting: dict[str, Any] = request.among(PromptOptions) | {"cache_salt": scope}
        questions = [*(turn.content for turn in request.history if turn.role == "user"), request.question]
        asked = [{"role": "user", "content": [{"text": question}]} for question in questions]
        scoring: dict[str, Any] = {"frame_model": limits.scoring.frame_model, "on_progress": self._report}
        chooser = chooser_of(decoder, asked, **scoring, **prompting)
        generation = self._generation(request, chooser)
        frames = FrameOptions.among(request.options)
        limits.check_frames(frames, "options")
        frames = chooser.with_default_selection(source, frames)
        video = self._within_limit(chooser, chooser.choose(source, frames))
        reply.select, reply.heard = frames.select, self._heard(request, source, frames, scope)
        about: dict[str, Any] = prompting | request.among(RedundancyOptions)
        about |= {"max_visual_tokens": frames.max_visual_tokens, "max_transcript_tokens": request.max_transcript_tokens}
        about |= {"video": video, "transcript": reply.heard}
        if request.is_chat:
            chat = decoder.chat(history=[turn.saved for turn in request.history], **about)
            return chat.stream(request.question, **generation)
        return decoder.stream(question=request.question, **about, **generation)

    def _generation(self, request: AskRequest, chooser: FrameChooser) -> dict[str, Any]:
        given: dict[str, Any] = request.among(GenerationOptions) | {"stop_strings": request.stop_strings or None}
        usual = THINKING_TOKENS if chooser.template.thinks_after(chooser.template.any_prompt()) else ANSWER_TOKENS
        wanted, limit = GenerationOptions(**given).max_new_tokens or usual, self._service.options.max_new_tokens
        if wanted > limit:
            self._notify(event({"warning": f"the server's --max-new-tokens is {limit:,}, so the answer gets no more"}))
        return given | {"max_new_tokens": min(wanted, limit), "on_progress": self._report}

    def _within_limit(self, chooser: FrameChooser, video: ChosenVideo) -> ChosenVideo:
        if len(video) <= (limit := self._service.options.max_frames):
            return video
        problem = f"the video gives {len(video):,} frames, and the server's --max-frames is {limit}"
        if video.asked.sets_count:
            raise ApiError(400, problem, "options")
        self._notify(event({"warning": f"{problem}, so it gets no more"}))
        return chooser.at_most(video, limit)

    def _heard(self, request: AskRequest, video: Source, frames: FrameOptions, scope: str | None) -> Transcript | None:
        """A server that names no speech model loads the default one now, if there is speech, as the command would."""
        if given := request.subtitles:
            return Transcript([Cue(*cue) for cue in given.cues], given.origin)
        own = self._service.options.speech
        speech = replace(SpeechOptions(request.transcript, request.language), speech_model=own.speech_model)
        if speech.transcript is None:
            return None
        return self._service.transcriber.transcript(video, speech, frames.time_range, self._report, scope)

    def _report(self, progress: Progress) -> None:
        """Of the decoding, the client needs to know only that it has begun."""
        if not self._is_decoding:
            self._notify(event({"progress": progress}))
        self._is_decoding = progress.stage == "decode"
