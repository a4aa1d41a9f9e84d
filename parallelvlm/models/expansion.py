"""Has the processor put a placeholder for each visual token into a prompt that the chat template wrote."""

import re
from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling, fromarray
from transformers.video_utils import VideoMetadata

from parallelvlm.errors import ParallelVLMError, VideoError, first_line
from parallelvlm.models.families import Family, ImageForm, Inputs
from parallelvlm.models.video_shape import HasShape
from parallelvlm.video.frames import mean_gap, scaled
from parallelvlm.video.limits import Size
from parallelvlm.vision.frame_cache import frame_key

CUT = "PVLMCUT"


class PromptImage(NamedTuple):
    picture: NDArray[np.uint8]  # [height, width, 3]
    max_pixels: int | None = None  # that the tower gets of it, however the processor enlarges and tiles
    min_pixels: int | None = None

    @property
    def key(self) -> Hashable:
        return frame_key([self.picture], (0, 0)), self.max_pixels, self.min_pixels


class ExpandedImage(NamedTuple):
    inputs: Inputs  # its own part of the processor's outputs
    is_alone: bool  # in the processor's call


class Expanded(NamedTuple):
    """A prompt with a placeholder for each visual token, and the processor's other outputs."""

    ids: list[int]
    videos: list[Inputs]  # with shapes in place of pixels
    images: Sequence[ExpandedImage] = ()
    # For each medium in turn, its place among `videos` and then `images`, and its placeholders.
    runs: Sequence[tuple[int, int]] = ()


def video_metadata(timestamps: Sequence[float], duration: float) -> VideoMetadata:
    """Tells a processor the true times, unrounded. Qwen2.5-VL takes its frame spacing from the total.

    Processors divide frame numbers by a rate, so at a rate of 1 the times can stand for the numbers.
    """
    times: Any = list(timestamps)
    return VideoMetadata(len(times) * mean_gap(times), 1, duration=duration, frames_indices=times)  # type: ignore[arg-type]


class Expander:
    """It calls the processor's tokenizer, so only one thread may use it at a time."""

    def __init__(self, processor: Any, family: Family) -> None:
        self.processor, self._tokenizer, self.family = processor, processor.tokenizer, family

    @property
    def takes_shapes(self) -> bool:
        """Whether the image processor works on tensors, which may then be on the meta device."""
        return getattr(self.processor.image_processor, "backend", None) == "torchvision"

    def expand(
        self, text: str, videos: Sequence[HasShape], images: Sequence[PromptImage], size: Size | None, by_shape: bool
    ) -> Expanded:
        """`size` overrides the scaling of a single video. With `by_shape`, no image's pixels are read."""
        opens = not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))
        if len(videos) != 1 or images:
            return self._with_media(text, videos, images, opens, by_shape)
        ids, inputs = self._with_video(text, videos[0], size, opens)
        return Expanded(ids, [inputs], runs=[(0, ids.count(self.family.video_id))])

    def _process(self, text: str, what: str, **arguments: Any) -> tuple[list[int], Inputs]:
        try:
            inputs = self.processor(text=[text], return_tensors="pt", **arguments)
        except ValueError as error:
            raise VideoError(f"the model cannot take these {what}: {first_line(error)}") from error
        return inputs.pop("input_ids")[0].tolist(), dict(inputs)

    def _with_video(self, text: str, video: HasShape, size: Size | None, opens: bool) -> tuple[list[int], Inputs]:
        timestamps = video.timestamps
        if len(timestamps) == 1:  # Qwen3-VL refuses less than a pair
            timestamps = timestamps * self.family.pictures_per_frame
        # On the meta device the processor works out the prompt without touching a pixel. So a prompt that is
        # too long is refused at once, and frames can be read and preprocessed while others are encoded.
        shapes = self.family.blank(len(timestamps), 3, *(size or video.size))
        return self._process(
            text,
            "frames",
            videos=[[shapes]],
            video_metadata=[video_metadata(timestamps, video.duration)],
            do_sample_frames=False,
            add_special_tokens=opens,
            **({} if self.family.size_shapes_prompt and not size else {"do_resize": False}),
        )

    def _with_media(
        self, text: str, videos: Sequence[HasShape], images: Sequence[PromptImage], opens: bool, by_shape: bool
    ) -> Expanded:
        """Processors cannot take videos of different lengths together, so each expands its own piece of the text.

        Images go together as far as they have one form, since a family may tile an image only if it is alone.
        """
        image_token, video_token = str(self.processor.image_token), str(self.processor.video_token)
        opener = re.escape(self.family.media_opener)
        marks = list(re.finditer(f"(?:{opener})?({re.escape(video_token)}|{re.escape(image_token)})", text))
        video_places = [place for place, mark in enumerate(marks) if mark[1] == video_token]
        image_places = [place for place, mark in enumerate(marks) if mark[1] != video_token]
        if (len(video_places), len(image_places)) != (len(videos), len(images)):
            raise ParallelVLMError("the model's chat template leaves out some of these videos or images")
        edges = [0, *(mark.start() for mark in marks), len(text)]
        lead, *pieces = (text[start:stop] for start, stop in pairwise(edges))

        written: dict[int, tuple[int, str]] = {}  # by a piece's place: the number of its medium, and its expanded text
        video_inputs, expanded_images = list[Inputs](), list[ExpandedImage]()
        for place, video in zip(video_places, videos, strict=True):
            ids, inputs = self._with_video(pieces[place], video, None, False)
            written[place] = len(video_inputs), self._as_text(ids)
            video_inputs.append(inputs)
        formed = [(place, image, self._form(image)) for place, image in zip(image_places, images, strict=True)]
        for _, neighbours in groupby(formed, lambda each: each[0] if each[2].as_video else each[2].arguments):
            places, members, forms = zip(*neighbours, strict=True)
            ids, inputs = self._with_images(CUT.join(pieces[place] for place in places), members, forms, by_shape)
            texts = self._as_text(ids).split(CUT)
            is_alone, tokens = len(texts) == 1, [piece.count(image_token) for piece in texts]
            parts = [inputs] if is_alone else self.family.split_images(inputs, tokens)
            for place, piece, part in zip(places, texts, parts, strict=True):
                written[place] = len(videos) + len(expanded_images), piece
                expanded_images.append(ExpandedImage(part, is_alone))

        in_order = [written[place] for place in range(len(marks))]
        runs = [(number, piece.count(image_token) + piece.count(video_token)) for number, piece in in_order]
        ids = self._tokenizer.encode(lead + "".join(piece for _, piece in in_order), add_special_tokens=opens)
        return Expanded(ids, video_inputs, expanded_images, runs)

    def _as_text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _form(self, image: PromptImage) -> ImageForm:
        size = image.picture.shape[0], image.picture.shape[1]
        form = self.family.image_form(self.processor, size, image.max_pixels) if image.max_pixels else ImageForm(size)
        return self.family.enlarging(self.processor, form, image.min_pixels) if image.min_pixels else form

    def _with_images(
        self, text: str, images: Sequence[PromptImage], forms: Sequence[ImageForm], by_shape: bool
    ) -> tuple[list[int], Inputs]:
        arguments = {**forms[0].arguments, "add_special_tokens": False}
        pictures: list[Any]
        if by_shape:
            pictures = [self.family.blank(3, *form.size) for form in forms]
            arguments["input_data_format"] = "channels_first"
            arguments["resample"] = Resampling.BICUBIC  # Lanczos would warn that it runs only on a CPU
        else:
            pictures = [fromarray(scaled(image.picture, form.size)) for image, form in zip(images, forms, strict=True)]
        if not forms[0].as_video:
            return self._process(text, "images", images=[pictures], **arguments)
        text = text.replace(self.processor.image_token, self.processor.video_token)
        frames = pictures[0][None] if by_shape else pictures
        return self._process(text, "images", videos=[frames], do_sample_frames=False, **arguments)
