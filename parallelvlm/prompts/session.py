"""The videos and images that are being asked about, and requests about them."""

import copy
import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from parallelvlm.answer import OnProgress
from parallelvlm.engine.call import Call
from parallelvlm.engine.core import Engine
from parallelvlm.engine.prefix import PrefixKey
from parallelvlm.engine.request import Handling, Request
from parallelvlm.engine.scheduler import Preempted
from parallelvlm.errors import OptionError
from parallelvlm.models import PromptLayout
from parallelvlm.models.expansion import PromptImage
from parallelvlm.models.frame_source import FrameSource
from parallelvlm.models.template import Message, Template, Turns, next_turn
from parallelvlm.options import QUESTION, GenerationOptions, PromptOptions, RedundancyOptions
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.prompts.frame_choice import ChosenVideo, FrameChooser, PromptMedia
from parallelvlm.prompts.messages import Conversation, ImagePart
from parallelvlm.prompts.narration import Narrated, Narration
from parallelvlm.speech.transcript import Stretch, Transcript
from parallelvlm.system.timer import Timer
from parallelvlm.video import Reindexed, Video, VideoFile
from parallelvlm.video.load import read_picture
from parallelvlm.video.source import Source
from parallelvlm.vision.frame_cache import frame_key
from parallelvlm.vision.redundancy import changing_frames

MARKUP = 32  # tokens: more than a template puts around a frame or a piece of text
SAFETY = 1.25  # for a tokenizer that needs more for that
LaidOut = tuple[list[int], PromptLayout]
AT_ONCE, WHEN_IDLE = Handling(), Handling(patience=math.inf)
ONE_TOKEN = GenerationOptions(max_new_tokens=1, min_new_tokens=0, do_sample=False)
Hear = Callable[[Source | None, SpeechOptions, Stretch], Transcript]


class OpenVideo:
    """The chosen frames of one video. Those of a file on disk are read only when they are needed."""

    def __init__(
        self, engine: Engine, template: Template, chosen: ChosenVideo, must_fit: bool, salt: str | None
    ) -> None:
        """With `must_fit`, frames that the context has no room for are refused before they are read."""
        self._engine, self._template, self._must_fit, self._salt = engine, template, must_fit, salt
        self._file = chosen if isinstance(chosen.video, VideoFile) else None  # a caller's frames are not held
        self.identity: Hashable = chosen.identity
        known = engine.prefixes.frame_sources.get((salt, self.identity))
        self.frames = known if known and known.is_loaded else self._unread(chosen)

    def _unread(self, chosen: ChosenVideo) -> FrameSource:
        return self._engine.target.frame_source(chosen.video, chosen.shape, self._template)

    def settle(self) -> None:
        """Once its size is final, it takes what it cannot read later."""
        source = self._file.video.source if self._file and isinstance(self._file.video, VideoFile) else None
        if not source or source.is_array or not isinstance(source.place, Path):
            self.load()  # a caller may well write the next frames to the same place
        if not self.identity:
            frames = self.frames
            times = (*frames.timestamps, *frames.frame_times, frames.duration)
            self.identity = (frame_key(frames.pictures, frames.size), times)
        self._engine.prefixes.frame_sources.setdefault((self._salt, self.identity), self.frames)

    def load(self) -> FrameSource:
        """Reads the frames now, after which their file or array may change or go away."""
        if self._must_fit and not self.frames.is_loaded:
            self._template.check_fit(self.frames, "?", None)
        try:
            self.frames.load()
        except Exception as error:
            if not self.recover(error):
                raise
            self.load()
        return self.frames

    def recover(self, error: BaseException) -> bool:
        """Whether the work that ended with this error gets a second try.

        It does if a damaged file had other frames than its index promised. `frames` are then the ones that it has.
        """
        if not isinstance(error, Reindexed):
            return False
        if self._file and not self.frames.is_loaded:
            self.frames = self._unread(self._file)
            if self.identity:
                self._engine.prefixes.frame_sources[self._salt, self.identity] = self.frames
        return True


class VideoSession:
    """The media of a conversation. Requests that it makes share a prefix with any others on the same media."""

    def __init__(
        self,
        engine: Engine,
        conversation: Conversation,
        redundancy: RedundancyOptions,
        prompt: Sequence[Message],
        options: PromptOptions,
        hear: Hear | None = None,
    ) -> None:
        """`prompt` is the longest that is known to be coming. `hear` is needed if a video has a `transcript`."""
        if redundancy.lossy and (len(conversation.videos) != 1 or conversation.images):
            raise OptionError(f"{redundancy.lossy[0]} needs a prompt with exactly one video, and no image")
        self.engine, self.options, self._redundancy = engine, options, redundancy
        self._holds_prefix = False
        self.template = engine.target.template.given(options, conversation.tools)
        self._selector, salt = conversation.selector.asked(prompt), options.scope
        chooser = FrameChooser(self.template, engine.target.stack.device.type, self._selector)
        must_fit = not redundancy.skip_static  # else there is no telling yet how many frames the prompt will have

        conversation = conversation.with_sources()
        self._anew = None  # otherwise a caller's frames are not held
        if any(frames.select == "question" for _, frames in conversation.videos):
            self._anew = partial(VideoSession, engine, conversation, redundancy, options=options, hear=hear)
        videos = [chooser.choose(source, options) for source, options in conversation.videos]
        media = PromptMedia(videos, [self._read_image(part) for part in conversation.images])
        if conversation.max_visual_tokens:
            media = chooser.within_budget(prompt, media, conversation.max_visual_tokens)
        self._videos = [OpenVideo(engine, self.template, video, must_fit, salt) for video in media.videos]
        self._images = media.images
        self._narration = self._narration_of(conversation, hear)
        if must_fit and not self._surely_fits(prompt):
            self._narration.fit(chooser, prompt, media)
            fitted = chooser.fitted(self._narration.added_to(prompt).messages, media, engine.longest_prompt)
            if fitted is not media:
                self._videos = [OpenVideo(engine, self.template, video, must_fit, salt) for video in fitted.videos]
        for video in self._videos:
            video.settle()

        own = object() if engine.target.hooks else None  # a hook may do something else for the next call
        self._scope = (own, salt, redundancy)

    def _narration_of(self, conversation: Conversation, hear: Hear | None) -> Narration:
        transcripts, max_tokens = [], None
        for (video, frames), speech in zip(conversation.videos, conversation.speech, strict=True):
            if speech.is_looked_for and isinstance(video, Video):
                warnings.warn("a Video has no sound or subtitles; give its file, or a transcript's", stacklevel=2)
            file = video.source if isinstance(video, VideoFile) else video if isinstance(video, Source) else None
            is_wanted = speech.transcript is not None
            transcripts.append(hear(file, speech, frames.time_range) if hear and is_wanted else Transcript())
            max_tokens = speech.max_transcript_tokens  # it is the whole prompt's
        return Narration(transcripts, self.template, max_tokens, self.engine.target.stack.device.type)

    def _read_image(self, part: ImagePart) -> PromptImage:
        max_pixels = part.options.max_pixels
        picture = read_picture(part.source, max_pixels)
        if max_pixels and part.is_low_detail:
            max_pixels = min(max_pixels, self.engine.target.family.frame_pixels)
        return PromptImage(picture, max_pixels, part.options.min_pixels)

    def _surely_fits(self, prompt: Sequence[Message]) -> bool:
        """Whether a bound on the prompt fits. Counting its tokens would double the wait for a cached video."""
        family = self.engine.target.family
        bound = sum(len(part.get("text", "").encode()) + MARKUP for message in prompt for part in message["content"])
        bound += sum(len(message.get("reasoning_content", "").encode()) for message in prompt)
        bound += sum(2 * len(ascii(message.get("tool_calls", ""))) for message in prompt)
        bound += self._narration.most_tokens + 4 * MARKUP * len(self._videos) * (not self._narration.is_empty)
        bound += sum(count * (tokens + MARKUP) for count, tokens in self._frames_and_tokens())
        has_others = self._images or self.template.calling
        return not has_others and SAFETY * bound < min(family.context, self.engine.longest_prompt(bound))

    def about(self, prompt: Sequence[Message]) -> "VideoSession":
        """This session, unless its frames were chosen for another question."""
        is_other = self._selector.asked(prompt).questions != self._selector.questions
        return self._anew(prompt) if self._anew and is_other else self

    @property
    def depends_on_question(self) -> bool:
        return self._anew is not None

    @property
    def encoded_bytes(self) -> float:
        """What its videos' frames take in a frame cache."""
        target = self.engine.target
        closing = target.family.closing_rows
        rows = sum(count * (tokens + closing) for count, tokens in self._frames_and_tokens())
        return rows * target.stack.states_need(1 + target.tower.deepstack_layers).per_row

    def _frames_and_tokens(self) -> list[tuple[int, int]]:
        """For each video: how many frames the tower gets, and the visual tokens of each."""
        family, sources = self.engine.target.family, [video.frames for video in self._videos]
        return [
            (-(-len(source.timestamps) // family.pictures_per_frame), family.frame_tokens(source.model_size))
            for source in sources
        ]

    def without_thinking(self) -> "VideoSession":
        """On the same media, with prompts that have the model answer at once."""
        other = copy.copy(self)
        other.template = self.template.without_thinking()
        return other

    def load(self) -> list[FrameSource]:
        return [video.load() for video in self._videos]

    def hold_prefix(self) -> None:
        """From its next request on, the prefix stays for as long as this object does, whatever the cache's bound."""
        self._holds_prefix = True

    @cached_property
    def _changing_frames(self) -> list[int]:
        return changing_frames(self.load()[0].pictures, self.engine.target.family.pictures_per_frame)

    def lay_out(self, messages: Sequence[Message], timer: Timer) -> LaidOut:
        target = self.engine.target
        with timer.span("target", "read"):
            if self._redundancy.skip_static:
                ids, layout = target.lay_out_some(messages, self.load()[0], self._changing_frames, self.template)
            else:
                videos = [video.frames for video in self._videos]
                ids, layout = target.lay_out(messages, videos, self._images, template=self.template)
        if (salt := self.options.scope) is not None:
            layout = replace(layout, media=[medium.scoped(salt) for medium in layout.media])
        return ids, layout

    def _prefix_key(self, layout: PromptLayout) -> PrefixKey:
        """Each link is the ids up to the end of a medium, and that medium's content."""
        key: list[Hashable] = [(self._scope, self.engine.adapter_state)]
        videos, start = iter(self._videos), 0
        for medium in layout.media:
            assert medium.frame_key
            content = next(videos).identity if medium.frame_times else medium.frame_key(0)
            key.append((layout.ids[start : medium.end].numpy().tobytes(), content))
            start = medium.end
        return tuple(key)

    def request(self, ids: list[int], layout: PromptLayout, options: GenerationOptions, timer: Timer) -> Request:
        """Checks the options against the prompt. `ids` are those of `lay_out`, with any text after them."""
        sampler = self.engine.sampler(ids, options, self.template.calling)
        key = self._prefix_key(layout)
        if self._holds_prefix:
            weakref.finalize(self, self.engine.prefixes.release, key, user := object())
            self.engine.prefixes.acquire(key, user)
            self._holds_prefix = False
        return Request(layout, ids, sampler, sampler, timer, key, self._redundancy, calling=self.template.calling)

    def calls(
        self,
        messages: Sequence[Message],
        options: Sequence[GenerationOptions],
        timer: Timer,
        on_progress: OnProgress | None = None,
        handling: Handling = AT_ONCE,
    ) -> list[Call]:
        """An answer to `messages` for each of the options. They share one layout."""
        return self._calls(self._narration.added_to(messages), (), options, timer, on_progress, handling)

    def preparing_call(self, turns: Turns, on_progress: OnProgress | None, handling: Handling = WHEN_IDLE) -> Call:
        """It prefills the media and the turns. Pruning needs a question, and gets one about the whole video."""
        return self.next_call(turns, QUESTION, None, on_progress, handling)

    def next_call(
        self,
        turns: Turns,
        question: str,
        options: GenerationOptions | None,
        on_progress: OnProgress | None,
        handling: Handling = AT_ONCE,
    ) -> Call:
        """An answer to a chat's question, after its earlier turns. With no options, it ends after the prefill."""
        narrated = self._narration.added_to(next_turn(turns, question, None))
        *earlier, question = narrated.questions
        turns = [(asked, answer) for asked, (_, answer) in zip(earlier, turns, strict=True)]
        messages, later_ids = self.template.chat(turns, question, self.options.system)
        prompt = narrated._replace(messages=messages)
        return self._calls(prompt, later_ids, [options], Timer(), on_progress, handling)[0]

    def _calls(
        self,
        prompt: Narrated,
        later_ids: Sequence[int],
        options: Sequence[GenerationOptions | None],
        timer: Timer,
        on_progress: OnProgress | None,
        handling: Handling,
    ) -> list[Call]:
        messages, cues = prompt

        def request(laid_out: LaidOut, own: GenerationOptions | None, timer: Timer) -> Request:
            ids, layout = laid_out
            made = self.request([*ids, *later_ids], layout, own or ONE_TOKEN, timer)
            return replace(made, picker=made.picker if own else None, handling=handling)

        def second_try(own: GenerationOptions | None, timer: Timer, error: BaseException) -> Request | None:
            recovered = [isinstance(error, Preempted), *(video.recover(error) for video in self._videos)]
            return request(self.lay_out(messages, timer), own, timer) if any(recovered) else None

        laid_out = self.lay_out(messages, timer)
        timers = [timer, *(Timer() for _ in options[1:])]
        return [
            Call(self.engine, request(laid_out, *each), on_progress, partial(second_try, *each), cues)
            for each in zip(options, timers, strict=True)
        ]
