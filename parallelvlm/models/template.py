"""Conversations as token ids. What a user wrote is always text, even where it spells a control token."""

import copy
import inspect
import json
import re
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling, fromarray
from transformers import ProcessorMixin
from transformers.video_utils import VideoMetadata

from parallelvlm.errors import OptionError, ParallelVLMError, VideoError, first_line
from parallelvlm.models.escaping import MARK, Escaper
from parallelvlm.models.families import Family, ImageForm, Inputs
from parallelvlm.models.processor_settings import sampling_rule, with_bounds
from parallelvlm.models.thinking import CLOSING, OPENING, SEPARATOR, Thinking
from parallelvlm.models.tool_calls import TAGS, Calling, CallTags, as_plain_messages
from parallelvlm.models.video_shape import HasShape
from parallelvlm.options import PromptOptions
from parallelvlm.options.tools import NO_TOOLS, ToolOptions
from parallelvlm.runtime.prompt import shared_prefix
from parallelvlm.video.frames import Rule, mean_gap, scaled
from parallelvlm.video.limits import Size
from parallelvlm.vision.frame_cache import frame_key

ANSWER, CUT = "PVLMANSWER", "PVLMCUT"
LONG_TOKEN = 8  # characters: more than text has on average
Message = dict[str, Any]  # a role, a list of parts as its content, and perhaps `reasoning_content` or these:
TOOL_FIELDS = {"tool_calls", "tool_call_id"}
Turns = Sequence[tuple[str, object]]  # questions, each with its answer
# What transformers takes for itself, or gives to a template. These are not for callers to set.
RESERVED = {*inspect.signature(ProcessorMixin.apply_chat_template).parameters, "conversations", "messages"}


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


def _message(role: str, text: str, video: bool = False) -> dict[str, Any]:
    return {"role": role, "content": [*([{"type": "video"}] if video else []), {"type": "text", "text": text}]}


def first_turn(question: str, system: str | None) -> list[Message]:
    return [*([_message("system", system)] if system else []), _message("user", question, video=True)]


def next_turn(turns: Turns, question: str, system: str | None) -> list[Message]:
    """`question` after earlier questions and their answers."""
    first, *later = [*(asked for asked, _ in turns), question]
    messages = first_turn(first, system)
    for (_, answer), asked in zip(turns, later, strict=True):
        messages += [_message("assistant", str(answer)) | reasoning_field(answer), _message("user", asked)]
    return messages


def reasoning_field(answer: object) -> dict[str, str]:
    """The `reasoning_content` for the message of an answer. It is empty if there is no reasoning."""
    reasoning = getattr(answer, "reasoning", None)
    return {} if reasoning is None else {"reasoning_content": reasoning}


def template_problem(processor: Any) -> str | None:
    """Why its chat template cannot write a question about a video."""
    try:
        text = processor.apply_chat_template(first_turn("Why?", None), add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        return f"failed: {first_line(error)}"
    marks = {"video": str(getattr(processor, "video_token", "")), "question": "Why?"}
    return next((f"leaves out the {part}" for part, mark in marks.items() if mark not in text), None)


def with_template(processor: Any) -> Any:
    """Many fine-tunes have their chat template only in tokenizer_config.json, where a processor does not look."""
    borrowed = getattr(getattr(processor, "tokenizer", None), "chat_template", None)
    if getattr(processor, "chat_template", None) or not borrowed:
        return processor
    other = copy.copy(processor)
    other.chat_template = borrowed
    return processor if template_problem(other) else other  # the language model's own may know no videos


class Template:
    def __init__(self, processor: Any, family: Family) -> None:
        self.processor, self._tokenizer, self.family = processor, processor.tokenizer, family
        self._lock = threading.Lock()  # calling a tokenizer can change its settings
        self._added_ids = set(self._tokenizer.added_tokens_decoder)
        self._escaper = Escaper(processor, TAGS)
        source = str(processor.chat_template)
        self._words = set(re.findall(r"\w+", source))  # its variables are among them
        self._thinking = Thinking.of(self._tokenizer, is_open=False)
        self._is_for_thinking = bool(self._thinking) and (OPENING in source or CLOSING in source)
        self._call_tags = CallTags.of(self._tokenizer, source)
        self._variables: dict[str, Any] = {}
        self._processor_settings: Mapping[str, Any] = {}
        self._tools = NO_TOOLS
        self._skips_thinking = False

    def given(self, options: PromptOptions, tools: ToolOptions = NO_TOOLS) -> "Template":
        """The same template, with a caller's `chat_template_kwargs`, `mm_processor_kwargs` and tools."""
        other, variables = copy.copy(self), options.chat_template_kwargs
        other._tools, other._processor_settings = tools, options.mm_processor_kwargs or {}
        other.processor = with_bounds(self.processor, self.family, other._processor_settings)
        other._variables = json.loads(self._escaper.text(json.dumps(variables or {}, ensure_ascii=False)))
        never_thinks = not (self._is_for_thinking or "enable_thinking" in self._words)
        if never_thinks and other._variables.get("enable_thinking") is False:  # many clients always send it
            del other._variables["enable_thinking"]
        for name in other._variables:
            if name in RESERVED or name in self._tokenizer.special_tokens_map:
                raise OptionError(f"chat_template_kwargs cannot set {name!r}, which is transformers' own argument")
            if name not in self._words:
                raise OptionError(
                    f"chat_template_kwargs has {name!r:.60}, which the model's chat template does not use"
                )
        return other

    def uses(self, variable: str) -> bool:
        return variable in self._words

    @property
    def sampling_rule(self) -> Rule | None:
        return sampling_rule(self.processor, self.family, self._processor_settings)

    @property
    def calling(self) -> Calling | None:
        """None if the answers to its prompts can call no tool."""
        may_call = self._tools.offered and (self._call_tags or self._tools.is_required)
        return Calling(self._tools, self._call_tags) if may_call else None

    def without_thinking(self) -> "Template":
        """Its prompts have the model answer at once, even if it has no switch for that."""
        other = copy.copy(self)
        other._variables = self._variables | ({"enable_thinking": False} if "enable_thinking" in self._words else {})
        other._skips_thinking = True
        return other

    def thinking_after(self, prompt: Sequence[int]) -> Thinking | None:
        """None if the answer to this prompt can have no reasoning. A tag in an earlier message does not count."""
        last_added = next((token for token in reversed(prompt) if token in self._added_ids), None)
        if not self._thinking or last_added == self._thinking.closing:
            return None
        return self._thinking._replace(is_open=last_added == self._thinking.opening)

    def thinks_after(self, prompt: Sequence[int]) -> bool:
        """Whether the model is meant to think. Many that never do have the tags in their tokenizer."""
        thinking = self.thinking_after(prompt)
        return thinking is not None and (thinking.is_open or self._is_for_thinking)

    def any_prompt(self) -> list[int]:
        """The ids of some question. It ends as every prompt of this template does."""
        return self._encode(self._render(*first_turn("?", None)))

    def _encode(self, text: str) -> list[int]:
        with self._lock:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
            return self._escaper.restored(ids) if MARK.search(text) else ids

    def _render(self, *messages: dict[str, Any]) -> str:
        """The prompt for an answer, or for the rest of one if the last message is the assistant's."""
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        arguments = self._variables | {ending: True}
        if self._call_tags and self._tools.offered:
            arguments["tools"] = [self._escaper.data(tool.definition) for tool in self._tools.offered]
        try:
            text: str = self.processor.apply_chat_template(list(messages), tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and can raise anything
            raise ParallelVLMError(f"the model's chat template failed: {first_line(error)}") from error
        if self._skips_thinking and text.rstrip().endswith(OPENING):
            return text.rstrip() + SEPARATOR + CLOSING + SEPARATOR
        return text

    def opening(
        self, video: HasShape, question: str, system: str | None, size: Size | None = None
    ) -> tuple[list[int], Inputs]:
        """`prompt` for one question about one video: the ids, and the processor's other outputs."""
        expanded = self.prompt(first_turn(question, system), [video], (), size)
        return expanded.ids, expanded.videos[0]

    def prompt(
        self,
        messages: Sequence[Message],
        videos: Sequence[HasShape],
        images: Sequence[PromptImage],
        size: Size | None = None,
    ) -> Expanded:
        """`messages` have a bare part in the place of each video and image. `size` overrides the videos' scaling."""
        if len(images) > 1 and self._takes_shapes:  # SmolVLM2 enlarges and tiles even a tiny image, into 150 MB
            self.family.room_after(len(self.ids_by_shape(messages, videos, images)), is_part=True)
        return self._expand(messages, videos, images, size, by_shape=False)

    def ids_by_shape(
        self, messages: Sequence[Message], videos: Sequence[HasShape], images: Sequence[PromptImage]
    ) -> list[int]:
        """The ids of `prompt`, with no work on any pixel where the processor allows that."""
        return self._expand(messages, videos, images, None, by_shape=self._takes_shapes).ids

    @property
    def _takes_shapes(self) -> bool:
        """Whether the image processor works on tensors, which may then be on the meta device."""
        return getattr(self.processor.image_processor, "backend", None) == "torchvision"

    def _expand(
        self,
        messages: Sequence[Message],
        videos: Sequence[HasShape],
        images: Sequence[PromptImage],
        size: Size | None,
        by_shape: bool,
    ) -> Expanded:
        text = self._render(*self._as_shown(messages))
        if len(text) > (enough := LONG_TOKEN * self.family.context):  # so that a huge text is refused quickly
            self.family.room_after(len(self._encode(text[:enough])) - 1, is_part=True)
        opens = not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))
        with self._lock:
            if len(videos) == 1 and not images:
                ids, inputs = self._with_video(text, videos[0], size, opens)
                expanded = Expanded(ids, [inputs], runs=[(0, ids.count(self.family.video_id))])
            else:
                expanded = self._with_media(text, videos, images, opens, by_shape)
            return expanded._replace(ids=self._escaper.restored(expanded.ids)) if MARK.search(text) else expanded

    def _as_shown(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Escaped. An answer that is sent back loses the lead that the template also writes before it."""
        has_tools = bool(self._tools.offered) or any(each["role"] == "tool" for each in messages)
        lead = self.answer_lead() if any(each["role"] == "assistant" for each in messages) else ""
        messages = self._with_system_first(messages)
        for message in messages if self._call_tags else as_plain_messages(messages, self._tools):
            escape = (
                self._escaper.data if message["role"] == "tool" else partial(self._escaper.text, has_tools=has_tools)
            )
            parts = [part | {"text": escape(part["text"])} if "text" in part else part for part in message["content"]]
            if message["role"] == "assistant" and parts:
                parts[0] = parts[0] | {"text": parts[0]["text"].removeprefix(lead)}
            shown = {"role": message["role"], "content": parts}
            shown |= {name: escape(message[name]) for name in message.keys() & {"reasoning_content"}}
            yield shown | {name: self._escaper.data(message[name]) for name in message.keys() & TOOL_FIELDS}

    def _with_system_first(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Some templates refuse a system message after the first, and some drop it. They get all in one, first."""
        if not any(each["role"] == "system" for each in messages[1:]):
            return messages
        with suppress(ParallelVLMError):
            if ANSWER in self._render(_message("system", "?"), _message("system", ANSWER), _message("user", "?")):
                return messages
        texts = ("".join(part["text"] for part in each["content"]) for each in messages if each["role"] == "system")
        return [_message("system", "\n\n".join(texts)), *(each for each in messages if each["role"] != "system")]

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

    def check_fit(self, video: HasShape, question: str, system: str | None) -> None:
        """Refuses a first turn that is past the context length. It needs neither frames nor weights."""
        self.family.room_after(len(self.opening(video, question, system)[0]))

    def rows_of(self, before: str, part: str, after: str) -> tuple[int, int]:
        """Where `part` of a first question starts and stops, counted back from the end of the turn's ids."""
        start, stop, whole = (
            self._encode(self._render(_message("user", self._escaper.text(text), video=True)))
            for text in (before, before + part, before + part + after)
        )
        first = shared_prefix(start, whole)
        return len(whole) - first, len(whole) - max(shared_prefix(stop, whole), first + 1)

    def _around_answer(self, question: str) -> tuple[str, str]:
        """What the template puts between the generation prompt and an answer, and after it to ask `question`."""
        first = _message("user", "?", video=True)
        text = self._render(first, _message("assistant", ANSWER), _message("user", self._escaper.text(question)))
        (before, _, after), prompt = text.partition(ANSWER), self._render(first)
        if not after:
            raise ParallelVLMError("the model's chat template leaves out earlier turns, so it cannot hold a chat")
        return before.removeprefix(prompt) if before.startswith(prompt) else "", after

    def text_ids(self, text: str) -> list[int]:
        return self._encode(self._escaper.text(text))

    def answer_lead(self) -> str:
        """What the model has learnt to write before an answer: a space, or nothing."""
        try:
            return "" if self._is_for_thinking else self._around_answer("?")[0]
        except ParallelVLMError:  # a template for one turn alone shows no answer
            return ""

    def answer_ids(self, text: str) -> list[int]:
        """An answer's text as if the model had written it."""
        lead = self.answer_lead()
        return self._encode(lead + self._escaper.text(text.removeprefix(lead)))

    def chat(self, turns: Turns, question: str, system: str | None) -> tuple[list[Message], list[int]]:
        """The prompt for `question` after earlier turns: messages, and the ids that follow theirs.

        A thinking model's template has its own rule for old reasoning, so it writes every turn anew.
        """
        if self._is_for_thinking:
            return next_turn(turns, question, system), []
        first, *later = [*(asked for asked, _ in turns), question]
        ids: list[int] = []
        for (_, answer), asked in zip(turns, later, strict=True):
            ids += self.follow_up(getattr(answer, "token_ids", None) or str(answer), asked)
        return first_turn(first, system), ids

    def follow_up(self, answer: Sequence[int] | str, question: str) -> list[int]:
        """The ids from an answer up to the next. Generated ids are kept: their text might tokenise otherwise."""
        answer = self.answer_ids(answer) if isinstance(answer, str) else answer
        turn = self._encode(self._around_answer(question)[1])
        closed = len(answer) > 0 and answer[-1] == turn[0] and turn[0] in self._added_ids
        return [*answer, *turn[closed:]]
