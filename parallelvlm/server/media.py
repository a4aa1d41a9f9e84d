"""A request's messages as the decoder takes them. Its videos and images are counted before any is decoded."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from parallelvlm import Video, load_video
from parallelvlm.options import FrameOptions, PromptOptions
from parallelvlm.options.processor import sampling_in
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.prompts.frame_choice import ChosenVideo, FrameChooser
from parallelvlm.prompts.messages import MAX_MEDIA, pixels_for, resolve_source, with_defaults, with_own_names
from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.errors import ApiError
from parallelvlm.server.fetch import Fetcher
from parallelvlm.server.options import ServerOptions
from parallelvlm.server.parts import Frames, ImagePart, Sampled, VideoPart
from parallelvlm.server.service import Service
from parallelvlm.video.load import declared_pixels
from parallelvlm.video.sequence import MAX_SECONDS
from parallelvlm.video.source import Source
from parallelvlm.video.stills import declared_size

MAX_PICTURE_PIXELS = 1 << 28  # in all of a request's images. A few bytes of PNG can declare a hundred million
FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form: the frames follow, with commas between them
SETTINGS = "media_io_kwargs.video"


class Medium(NamedTuple):
    message: int
    part: int
    is_video: bool
    url: str
    detail: str
    settings: dict[str, Any]  # its part's own, by the library's names

    @property
    def where(self) -> str:
        return _place(self.message, self.part)

    @property
    def is_frame_list(self) -> bool:
        return self.is_video and self.url.startswith(FRAME_LIST)

    @property
    def is_video_file(self) -> bool:
        return self.is_video and not self.is_frame_list


def _place(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


def _speech_options(asked: Frames, options: ServerOptions) -> SpeechOptions:
    if asked.transcript == "auto" and not options.transcribes:
        problem = 'this server was started without --speech-model, so transcript can be only "subtitles" or "none"'
        raise ApiError(400, problem, f"{SETTINGS}.transcript")
    return replace(options.speech, **asked.model_dump(include={"transcript", "language"}, exclude_none=True))


class Media:
    """The media of one request. `locate` waits for the network, and `read` then works on a thread."""

    def __init__(self, request: ChatRequest, service: Service, scope: str | None) -> None:
        self._request, self._service, self._options, self._scope = request, service, service.options, scope
        self._asked = request.media_io_kwargs.video
        self._sampling = sampling_in(request.served(PromptOptions).get("mm_processor_kwargs", {}))
        self._defaults = asdict(service.options.frames)
        if self._sampling or self._asked.is_unlimited:
            self._defaults |= {"num_frames": None, "fps": None}
        self._frame_options({})  # to check them, even with no video
        self._speech = _speech_options(self._asked, service.options)
        self._media = [
            self._medium(number, at, part)
            for number, message in enumerate(request.messages)
            for at, part in enumerate(message.content)
            if isinstance(part, ImagePart | VideoPart)
        ]
        self._sources: dict[str, Any] = {}
        self._frames = self._pixels = 0  # so far
        if len(self._media) > (most := min(service.options.max_frames, MAX_MEDIA)):
            raise ApiError(400, f"the messages have {len(self._media):,} videos and images; the limit is {most}")
        if self.has_video_files and (name := next(iter(self._asked.placing), None)):
            raise ApiError(
                400, f"{name} places a list of frames, and a video file has its own times", f"{SETTINGS}.{name}"
            )
        self._count(sum(medium.url.count(",") if medium.is_frame_list else 1 for medium in self._media))

    def _medium(self, message: int, at: int, part: ImagePart | VideoPart) -> Medium:
        where, address, is_video = _place(message, at), part.address, isinstance(part, VideoPart)
        kind = "video_url" if is_video else "image_url"
        url = self._service.media_cache.url(address.url, part.uuid, (kind, self._scope), where)
        beside, within = (
            each.model_dump(include=set(Sampled.model_fields), exclude_none=True) for each in (part, address)
        )
        return Medium(message, at, is_video, url, address.detail, with_own_names(where, beside | within))

    def _frame_options(self, own: dict[str, Any], detail: str = "auto") -> FrameOptions:
        """A part's own settings come before the request's, and those before the server's."""
        settings = with_defaults(own, with_defaults(self._asked.served(FrameOptions), self._defaults))
        settings["max_pixels"] = pixels_for(detail, settings.get("max_pixels"))
        frames = FrameOptions(**settings)
        self._options.check_frames(frames, SETTINGS)
        return frames

    def __bool__(self) -> bool:
        return bool(self._media)

    @property
    def has_video_files(self) -> bool:
        return any(medium.is_video_file for medium in self._media)

    async def locate(self) -> None:
        fetcher = Fetcher(self._service.client, self._options)
        for medium in self._media:
            self._sources[medium.where] = await fetcher.locate(medium.url, medium.where)

    def read(self, chooser: FrameChooser) -> dict[str, Any]:
        """The decoder's arguments for the prompt. The decoder then decodes the pictures."""
        given = {each.where: self._pictures(each) for each in self._media if not each.is_video_file}
        given |= self._videos(chooser, [each for each in self._media if each.is_video_file])
        messages = [
            message.for_decoder({each.part: given[each.where] for each in self._media if each.message == number})
            for number, message in enumerate(self._request.messages)
        ]
        is_one_video = [medium.is_video for medium in self._media] == [True]
        redundancy = asdict(self._options.redundancy) if is_one_video else {}
        budgets = {
            "max_visual_tokens": self._frame_options({}).max_visual_tokens,
            "max_transcript_tokens": self._speech.max_transcript_tokens,
        }
        return {"messages": messages, "frame_model": self._options.scoring.frame_model, **budgets, **redundancy}

    def _pictures(self, medium: Medium) -> dict[str, Any]:
        """The part for an image, or for a list of frames."""
        where, source = medium.where, self._sources.pop(medium.where)
        if medium.is_video:
            return self._frame_list(medium, [self._picture(where, FRAME_LIST + each) for each in source.split(",")[1:]])
        max_pixels = pixels_for(medium.detail, medium.settings.get("max_pixels", self._options.frames.max_pixels))
        own = {"detail": medium.detail, **medium.settings, "max_pixels": max_pixels}
        return {"type": "image", "image": self._picture(where, source), **own}

    def _frame_list(self, medium: Medium, files: list[Any]) -> dict[str, Any]:
        """Its `fps` is the rate at which the frames were taken. The server's own count does not apply to it.

        The processor's `fps` is that rate too, as qwen-vl-utils gives it. Beside the first, it thins the list.
        """
        asked = self._asked.served(FrameOptions) | medium.settings
        own = asdict(self._frame_options(medium.settings, medium.detail))
        rate = asked.get("fps") or self._sampling.get("fps") or 1
        count = asked.get("num_frames") or self._sampling.get("num_frames")
        thinned = self._sampling.get("fps") if asked.get("fps") and not count else None
        own |= {"num_frames": count, "fps": thinned, "max_visual_tokens": None}
        video = _placed(load_video(files, max_pixels=own["max_pixels"]), self._asked, rate)
        return {"type": "video", "video": video, **own}

    def _picture(self, where: str, source: Any) -> Any:
        file = resolve_source(where, source)
        self._count_pixels(where, declared_pixels(Source(file)))
        return file

    def _count_pixels(self, where: str, pixels: int) -> None:
        self._pixels += pixels
        if self._pixels > MAX_PICTURE_PIXELS:
            raise ApiError(400, f"with {where}, the images are over the limit of {MAX_PICTURE_PIXELS:,} pixels", where)

    def _videos(self, chooser: FrameChooser, files: list[Medium]) -> dict[str, dict[str, Any]]:
        """If no count was asked for, the videos share the frames that the limit leaves, the shortest first."""
        sources = {
            each.where: Source(resolve_source(each.where, self._sources.pop(each.where)), is_fixed=True)
            for each in files
        }
        for where, source in sources.items():
            self._count_pixels(where, math.prod(declared_size(source) or [0]))  # a picture is decoded as it is opened
        options = {each.where: self._frame_options(each.settings, each.detail) for each in files}
        videos = {where: _chosen(chooser, source, options[where]) for where, source in sources.items()}
        for done, where in enumerate(sorted(videos, key=lambda where: len(videos[where]))):
            if not options[where].sets_count:
                share = (self._options.max_frames - self._frames) // (len(videos) - done)
                videos[where] = chooser.at_most(videos[where], 1 + share)
            self._count(len(videos[where]) - 1)  # it has counted as one so far
        hear = self._service.transcriber.transcript
        heard = {
            where: hear(source, self._speech, options[where].time_range, salt=self._scope)
            for where, source in sources.items()
        }
        return {where: {"type": "video", "video": video, "transcript": heard[where]} for where, video in videos.items()}

    def _count(self, frames: int) -> None:
        self._frames += frames
        if self._frames > self._options.max_frames:
            problem = f"the request has at least {self._frames:,} frames; the limit is {self._options.max_frames}"
            raise ApiError(400, problem, "messages")


def _chosen(chooser: FrameChooser, source: Source, options: FrameOptions) -> ChosenVideo:
    """As in vLLM, `num_frames` beside `fps` is a bound."""
    if not (options.num_frames and options.fps):
        return chooser.choose(source, options)
    return chooser.at_most(chooser.choose(source, replace(options, num_frames=None)), options.num_frames)


def _placed(video: Video, asked: Frames, rate: float) -> Video:
    """A list's frames at the times of their `frames_indices`."""
    indices = asked.frames_indices or range(len(video))
    if len(indices) != len(video):
        problem = f"frames_indices has {len(indices):,} numbers, and the list has {len(video):,} frames"
        raise ApiError(400, problem, f"{SETTINGS}.frames_indices")
    total = asked.total_num_frames or max(indices) + 1
    if max(indices) >= total or list(indices) != sorted(indices):
        raise ApiError(400, "frames_indices must be in order, and below total_num_frames", f"{SETTINGS}.frames_indices")
    if not (duration := asked.duration or total / rate) <= MAX_SECONDS:
        raise ApiError(400, f"at fps={rate:g}, these frames would last for over {MAX_SECONDS:,.0f} seconds", SETTINGS)
    return Video(video.frames, [index / rate for index in indices], duration)
