"""Which frames a model sees of a video, and at what size. Choosing needs no weights, and reads as little as it can."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from parallelvlm.errors import OptionError
from parallelvlm.models.expansion import PromptImage
from parallelvlm.models.families import Family
from parallelvlm.models.template import Message, Template
from parallelvlm.models.video_shape import VideoShape
from parallelvlm.options import FrameOptions
from parallelvlm.options.processor import MAX_ENLARGED
from parallelvlm.prompts.fitting import Limit, Reduction, mildest, reductions
from parallelvlm.prompts.selection import Selection, Selector
from parallelvlm.video import Video, VideoFile, open_video
from parallelvlm.video.frames import DEFAULT_FRAMES, fingerprint, stacked, subsample, within
from parallelvlm.video.limits import fitted
from parallelvlm.video.load import read_video, reading_frames
from parallelvlm.video.sequence import is_sequence
from parallelvlm.video.source import Source

ACCELERATOR_FRAMES = 32


def even_frames(device_type: str) -> int:
    """How many evenly spaced frames to take where no model's rule applies."""
    return DEFAULT_FRAMES if device_type == "cpu" else ACCELERATOR_FRAMES


@dataclass(frozen=True, eq=False)
class ChosenVideo:
    """The frames that the model is to see. A decoder takes it in the place of a video."""

    video: Video | VideoFile
    asked: FrameOptions
    family: Family
    follows_rule: bool  # the model's own, since no count was asked for
    origin: Hashable  # with the other fields, it tells the frames from any others. None if only reading can
    reduction: Reduction = Reduction()  # noqa: RUF009 - a tuple
    selection: Selection | None = None  # None if the frames are evenly spaced

    def __len__(self) -> int:
        return len(self.video.timestamps)

    @property
    def identity(self) -> Hashable:
        selected = self.selection and tuple(self.video.timestamps)
        return self.origin and (self.origin, self.asked, self.follows_rule, self.reduction, selected)

    @property
    def seconds(self) -> float:
        """The length of the stretch that the frames are from."""
        start, end = self.asked.time_range
        return max(min(end, self.video.duration) - start, 0)

    @property
    def shape(self) -> VideoShape:
        """What the processor is told."""
        return self.shape_at(Reduction())

    def shape_at(self, reduction: Reduction) -> VideoShape:
        """After a further reduction, without making it. The times of fewer frames are estimates."""
        times, duration, size = list(self.video.timestamps), self.video.duration, self.video.size
        if reduction.num_frames and reduction.num_frames < len(times):
            times = np.linspace(times[0], times[-1], reduction.num_frames).tolist()
        shape = VideoShape(times, duration, fitted(size, reduction.max_pixels))
        asked, own_size = self.asked, shape.size
        max_pixels = _lowest(asked.max_pixels, self.reduction.max_pixels, reduction.max_pixels)
        if self.follows_rule:
            shape = self.family.as_sampled(shape, self.seconds, max_pixels)
        if asked.min_pixels or asked.total_pixels:
            shape = shape._replace(size=own_size)
            shape = self.family.within_pixels(shape, asked.min_pixels, max_pixels, asked.total_pixels)
        if self.selection:
            shape = self.family.as_uneven(shape, [max(time - self.selection.start, 0) for time in times])
        return shape

    def as_told(self) -> Video:
        """Decoded, with the size and the times of `shape`. A processor or a decoder that gets it sees the same."""
        loaded = self.loaded()
        assert isinstance(loaded.video, Video)
        frames, (timestamps, duration, size, _) = loaded.video.frames, loaded.shape
        if size != loaded.video.size:
            pictures = (torch.tensor(picture).permute(2, 0, 1) for picture in frames)
            scaled = (self.family.scale_sampled(picture, size).permute(1, 2, 0).numpy() for picture in pictures)
            frames = stacked(scaled, len(frames), size)
        return Video(frames, timestamps, duration)

    def loaded(self) -> "ChosenVideo":
        """The same video with its frames decoded, at their full size."""
        with reading_frames():
            return self if isinstance(self.video, Video) else replace(self, video=self.video.load())


class PromptMedia(NamedTuple):
    videos: Sequence[ChosenVideo]
    images: Sequence[PromptImage] = ()


class FrameChooser:
    def __init__(self, template: Template, device_type: str, selector: Selector | None = None) -> None:
        self.family, self.template = template.family, template
        self._selector = selector or Selector()
        self._rule = template.sampling_rule
        self._least_useful_pixels = self.family.least_useful_pixels(template.processor)
        self._even_frames = even_frames(device_type)

    def choose(self, source: Any, options: FrameOptions) -> ChosenVideo:
        """The even frames, or as many or fewer of those that `select` asks for."""
        if isinstance(source, ChosenVideo):
            return source
        even = self._even(source, replace(options, select=None))
        if options.is_even:
            return even
        with reading_frames():
            selection = self._selector.select(source, even.video, options, self.family.pictures_per_frame)
            if not selection:
                return even
            video = selection.take(len(even), options.max_pixels)
        origin = fingerprint(video) if isinstance(video, Video) else even.origin
        return replace(even, video=video, origin=origin, selection=selection)

    def with_default_selection(self, source: Any, options: FrameOptions) -> FrameOptions:
        """The default of `ask`, `chat` and the demo: "changes" if the even frames would be over a second apart."""
        if options.select or options.sets_count or options.reader == "decord":
            return options
        even = self._even(source, options)
        if not isinstance(file := even.video, VideoFile) or len(even) == len(
            within(file.times, options, file.duration)
        ):
            return options
        is_too_long = even.seconds > len(even) / self.family.pictures_per_frame + 1
        return replace(options, select="changes") if is_too_long else options

    def _even(self, source: Any, options: FrameOptions) -> ChosenVideo:
        """With no count in the options, the model's rule samples a file or a folder. Decoded frames are used whole."""
        is_decoded = isinstance(source, Video | list | tuple)
        follows_rule = bool(self._rule) and not (is_decoded or options.sets_count)
        options = replace(options, max_visual_tokens=None)  # that is the whole prompt's
        if not (is_decoded or follows_rule):
            options = options.with_default_count(self._even_frames)
        with reading_frames():
            if isinstance(source, Video) or is_sequence(source):
                frames = read_video(source, options, self._rule)
                sizes = {name: getattr(options, name) for name in ("min_pixels", "max_pixels", "total_pixels")}
                asked = options if follows_rule else FrameOptions(**sizes)
                return ChosenVideo(frames, asked, self.family, follows_rule, fingerprint(frames))
            file = source if isinstance(source, Source | VideoFile) else Source(source)
            origin = (file.source if isinstance(file, VideoFile) else file).identity
            return ChosenVideo(open_video(file, options, self._rule), options, self.family, follows_rule, origin)

    def choose_for(self, prompt: Sequence[Message], source: Any, options: FrameOptions, must_fit: bool) -> ChosenVideo:
        """What a decoder would take of a prompt's one video, but for the limit of its memory."""
        media = PromptMedia([self.choose(source, options)])
        if options.max_visual_tokens:
            media = self.within_budget(prompt, media, options.max_visual_tokens)
        return (self.fitted(prompt, media) if must_fit else media).videos[0]

    def at_most(self, chosen: ChosenVideo, count: int) -> ChosenVideo:
        """The video with no more than `count` frames, evenly spaced in time unless they were selected."""
        whole_frames = count - count % self.family.pictures_per_frame
        return self._reduced(chosen, Reduction(num_frames=whole_frames or count)) if len(chosen) > count else chosen

    def tokens(self, prompt: Sequence[Message], media: PromptMedia) -> tuple[int, int]:
        """The prompt's length, and how much of it is visual."""
        return self._tokens(prompt, [video.shape for video in media.videos], media.images)

    def within_budget(self, prompt: Sequence[Message], media: PromptMedia, budget: int) -> PromptMedia:
        """The media with at most `budget` visual tokens in all. Every video and image may give way."""

        @cache
        def visual_at(reduction: Reduction) -> int:
            shapes = [video.shape_at(self._effective(reduction)) for video in media.videos]
            return self._tokens(prompt, shapes, _bounded(media.images, reduction))[1]

        if visual_at(Reduction()) <= budget:
            return media
        choices = self._reductions(media.videos, media.videos, media.images)
        if not (reduction := mildest(visual_at, choices, Limit(budget, budget, "max_visual_tokens"))):
            least = visual_at(choices[-1])
            raise OptionError(f"max_visual_tokens is {budget:,}, and this model needs at least {least:,} here")
        videos = [self._reduced(video, self._effective(reduction)) for video in media.videos]
        return self.within_budget(prompt, PromptMedia(videos, _bounded(media.images, reduction)), budget)

    def fitted(
        self, prompt: Sequence[Message], media: PromptMedia, rows_in_memory: Callable[[int], int] | None = None
    ) -> PromptMedia:
        """Within the model's context and the free memory, if that can be done. Only what the caller left open changes.

        `rows_in_memory` takes the rows that are wanted, and returns how many there is room for.
        """
        scalable = [video for video in media.videos if self.family.size_shapes_prompt and not video.asked.max_pixels]
        thinnable = [video for video in media.videos if video.follows_rule]
        if not (scalable or thinnable):
            return media

        def allowed(video: ChosenVideo, reduction: Reduction) -> Reduction:
            max_pixels = reduction.max_pixels if video in scalable else None
            return Reduction(max_pixels, reduction.num_frames if video in thinnable else None)

        @cache
        def tokens_at(reduction: Reduction) -> int:
            shapes = [video.shape_at(allowed(video, reduction)) for video in media.videos]
            return self._tokens(prompt, shapes, media.images)[0]

        tokens, limits = tokens_at(Reduction()), [Limit.of_context(self.family)]
        limits += [Limit.of_memory(rows_in_memory(tokens))] if rows_in_memory else []
        limit = min(limits)._replace(goal=min(each.goal for each in limits))
        if tokens <= limit.most or not (reduction := mildest(tokens_at, self._reductions(scalable, thinnable), limit)):
            return media
        settings = {"max_pixels": scalable and reduction.max_pixels, "num_frames": reduction.num_frames}
        lowered = " and ".join(f"{name}={value}" for name, value in settings.items() if value)
        problem = f"a prompt of {tokens:,} tokens would not fit {limit.name}"
        remedy = f"so it gets {lowered}, which makes {tokens_at(reduction):,}"
        warnings.warn(f"{problem}, {remedy}; set max_visual_tokens to choose for yourself", stacklevel=2)
        return media._replace(videos=[self._reduced(video, allowed(video, reduction)) for video in media.videos])

    def _tokens(
        self, prompt: Sequence[Message], videos: Sequence[VideoShape], images: Sequence[PromptImage]
    ) -> tuple[int, int]:
        ids = self.template.ids_by_shape(prompt, videos, images)
        closing = self.family.closing_rows if len(videos) == 1 and not images else 0  # as `stats` counts them
        return len(ids), sum(map(ids.count, self.family.placeholder_ids)) - closing

    def _effective(self, reduction: Reduction) -> Reduction:
        """Where every frame gets one size, scaling one first would only blur it."""
        return reduction if self.family.size_shapes_prompt else reduction._replace(max_pixels=None)

    def _reductions(
        self, scalable: Sequence[ChosenVideo], thinnable: Sequence[ChosenVideo], images: Sequence[PromptImage] = ()
    ) -> list[Reduction]:
        pixels = [math.prod(video.shape.size) for video in scalable]
        pixels += [math.prod(video.video.size) for video in scalable]
        pixels += [image.max_pixels or MAX_ENLARGED for image in images]
        frames = max(map(len, thinnable), default=0)
        least = self._least_useful_pixels
        return reductions(max(pixels, default=least), least, frames, self.family.pictures_per_frame)

    def _reduced(self, chosen: ChosenVideo, reduction: Reduction) -> ChosenVideo:
        count = reduction.num_frames if (reduction.num_frames or math.inf) < len(chosen) else None
        if not (count or reduction.max_pixels):
            return chosen
        both = Reduction(
            _lowest(chosen.reduction.max_pixels, reduction.max_pixels), count or chosen.reduction.num_frames
        )
        with reading_frames():
            if chosen.selection:
                max_pixels = _lowest(chosen.asked.max_pixels, both.max_pixels)
                frames, times = chosen.selection.frames, chosen.video.timestamps
                taken = chosen.selection.take(count, max_pixels) if count else frames.at(times, max_pixels)
                origin = fingerprint(taken) if isinstance(taken, Video) else chosen.origin
                return replace(chosen, video=taken, origin=origin, reduction=both)
            if isinstance(chosen.video, Video):
                video = subsample(chosen.video, FrameOptions(count, max_pixels=reduction.max_pixels))
                return replace(chosen, video=video, origin=fingerprint(video), reduction=both)
            options = replace(
                chosen.asked, max_pixels=_lowest(chosen.asked.max_pixels, both.max_pixels), min_pixels=None
            )
            options = replace(options, num_frames=both.num_frames, fps=None) if both.num_frames else options
            return replace(chosen, video=chosen.video.choosing(options, self._rule), reduction=both)


def _bounded(images: Sequence[PromptImage], reduction: Reduction) -> list[PromptImage]:
    return [image._replace(max_pixels=_lowest(image.max_pixels, reduction.max_pixels)) for image in images]


def _lowest(*bounds: int | None) -> int | None:
    return min(filter(None, bounds), default=None)
