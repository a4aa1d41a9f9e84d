"""A caller's messages, in transformers' form or in OpenAI's, checked and taken apart."""

import base64
import binascii
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from parallelvlm.answer import ToolCall
from parallelvlm.errors import OptionError, PromptTooLong
from parallelvlm.models.template import Message
from parallelvlm.options import LOW_DETAIL_PIXELS, FrameOptions, check_choice, check_text
from parallelvlm.options.declaring import MAX_TEXT, check_json_object, check_type
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.options.tools import NO_TOOLS, ToolOptions
from parallelvlm.prompts.selection import Selector
from parallelvlm.video import VideoFile
from parallelvlm.video.sequence import is_sequence
from parallelvlm.video.source import Source

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
PARTS = ("text", "image", "image_url", "video", "video_url")
MAX_MEDIA, MAX_MESSAGES = 256, 4096
FRAME_OPTIONS = {option.name for option in fields(FrameOptions)} - {"max_visual_tokens"}  # that is the prompt's
SPEECH_OPTIONS = {"transcript", "language"}
# What a part may say besides where its medium is.
SETTINGS = {"video": FRAME_OPTIONS | SPEECH_OPTIONS, "image": {"min_pixels", "max_pixels"}}
# qwen-vl-utils has these names for the same.
ALIASES = {"nframes": "num_frames", "sample_fps": "fps", "video_start": "start", "video_end": "end"}
NO_SPEECH = SpeechOptions()
DETAILS = ("auto", "high", "low", "original")  # OpenAI's
UNUSED = {"name", "token_ids"}  # of a message: no template shows a name, and a saved chat's answers have their ids
MEDIA = {"user": {"image", "video"}, "tool": {"image"}}
FIELDS = {"assistant": {"reasoning_content", "tool_calls"}, "tool": {"tool_call_id"}}  # besides a role and a content


class ImagePart(NamedTuple):
    source: Any
    options: FrameOptions
    is_low_detail: bool


@dataclass(frozen=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)  # with a bare part in the place of each medium
    videos: list[tuple[Any, FrameOptions]] = field(default_factory=list)
    images: list[ImagePart] = field(default_factory=list)
    max_visual_tokens: int | None = None
    speech: list[SpeechOptions] = field(default_factory=list)  # for each video
    selector: Selector = field(default_factory=Selector)
    tools: ToolOptions = NO_TOOLS

    @classmethod
    def about(cls, video: Any, frames: FrameOptions, speech: SpeechOptions = NO_SPEECH) -> "Conversation":
        """The medium of questions about one video."""
        return cls(videos=[(video, frames)], max_visual_tokens=frames.max_visual_tokens, speech=[speech])

    @classmethod
    def of(cls, messages: Any, frames: FrameOptions, speech: SpeechOptions = NO_SPEECH) -> "Conversation":
        """`frames` and `speech` hold for each video whose part does not say otherwise."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise OptionError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        if len(messages) > MAX_MESSAGES:
            raise OptionError(f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}")
        conversation = cls(max_visual_tokens=frames.max_visual_tokens)
        for index, message in enumerate(messages):
            conversation._add(f"messages[{index}]", message, frames, speech)
        is_of_one_video = not (speech.transcript is None or speech.is_looked_for)
        if is_of_one_video and sum(each.transcript is speech.transcript for each in conversation.speech) > 1:
            raise OptionError("the messages have several videos, so give each one's transcript in its own part")
        conversation._check_ending()
        if (count := len(conversation.videos) + len(conversation.images)) > MAX_MEDIA:
            raise OptionError(f"the messages have {count} videos and images; the limit is {MAX_MEDIA}")
        texts = (part.get("text", "") for message in conversation.messages for part in message["content"])
        reasoning = (message.get("reasoning_content", "") for message in conversation.messages)
        calls = (str(call) for message in conversation.messages for call in message.get("tool_calls", ()))
        if (length := sum(map(len, [*texts, *reasoning, *calls]))) > MAX_TEXT:
            raise PromptTooLong(f"the messages have {length:,} characters; the limit is {MAX_TEXT:,}")
        return conversation

    def _check_ending(self) -> None:
        """A last message of the assistant's is continued. One with no text only says whose turn it is."""
        last = self.messages[-1]
        if "tool_calls" in last:
            raise OptionError("the last message has tool_calls, so their results must follow it")
        if self.is_continued and not any(part["text"] for part in last["content"]):
            if last.get("reasoning_content"):
                raise OptionError("the last message has only reasoning_content; only its content can be continued")
            self.messages.pop()
        if not any(message["role"] == "user" for message in self.messages) or self.messages[-1]["role"] == "system":
            raise OptionError("the messages must have one of the user's, and cannot end with a system message")

    @property
    def is_continued(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"

    def with_sources(self) -> "Conversation":
        """Opens the files that will be read more than once, for their speech or for each question. A pipe cannot be."""

        def opened(video: Any, frames: FrameOptions, speech: SpeechOptions) -> Any:
            is_file = isinstance(video, str | os.PathLike) or hasattr(video, "read")
            is_reread = speech.transcript is not None or (frames.select == "question" and hasattr(video, "read"))
            is_wanted = is_file and is_reread and not isinstance(video, VideoFile)
            return Source(video) if is_wanted and not is_sequence(video) else video

        pairs = zip(self.videos, self.speech, strict=True)
        return replace(self, videos=[(opened(video, frames, speech), frames) for (video, frames), speech in pairs])

    def _add(self, where: str, message: Any, frames: FrameOptions, speech: SpeechOptions) -> None:
        if not isinstance(message, Mapping):
            raise OptionError(f"{where} must be a dict with a role and a content; got {type(message).__name__}")
        check_choice(f"the role of {where}", message.get("role"), list(ROLES))
        role, content = ROLES[message["role"]], message.get("content")
        _refuse_others(where, message, {"role", "content", *UNUSED, *FIELDS.get(role, ())})
        calls = _calls_in(where, message.get("tool_calls") or [])
        if calls and not content:
            content = []
        elif isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if not (isinstance(content, list | tuple) and (content or calls)):
            raise OptionError(f"the content of {where} must be a string or a list of parts")
        parts = [self._part(f"{where}.content[{index}]", part, frames, speech) for index, part in enumerate(content)]
        if unfit := {part["type"] for part in parts} - {"text", *MEDIA.get(role, ())}:
            raise OptionError(f"{where} has a part of the type {min(unfit)}, which only the user's messages can")
        if role == "user" and all("text" in part and not part["text"].strip() for part in parts):
            raise OptionError(f"{where} is empty")
        self.messages.append({"role": role, "content": parts})
        if (reasoning := reasoning_in(where, message)) is not None:
            self.messages[-1]["reasoning_content"] = reasoning
        if calls:
            self.messages[-1]["tool_calls"] = calls
        if message.get("tool_call_id"):
            check_text(f"the tool_call_id of {where}", message["tool_call_id"])
            self.messages[-1]["tool_call_id"] = message["tool_call_id"]

    def _part(self, where: str, part: Any, frames: FrameOptions, speech: SpeechOptions) -> dict[str, str]:
        if not isinstance(part, Mapping):
            raise OptionError(f"{where} must be a dict with a type; got {type(part).__name__}")
        part = {"type": next((kind for kind in PARTS if kind in part), None), **part}  # as qwen-vl-utils allows
        check_choice(f"the type of {where}", part["type"], PARTS)
        if (kind := part["type"].removesuffix("_url")) == "text":
            _refuse_others(where, part, {"type", "text"})
            if not isinstance(text := part.get("text"), str) or text.strip():
                check_text(f"the text of {where}", text)
            return {"type": "text", "text": str(text)}

        inner = part.get(part["type"])  # OpenAI's form nests the rest
        flat = {**part, part["type"]: None, **inner} if isinstance(inner, Mapping) else part
        flat = with_own_names(where, flat) if kind == "video" else flat
        places = [name for name in (part["type"], "url", "path", "base64") if flat.get(name) is not None]
        if len(places) != 1:
            raise OptionError(f"{where} must give its {kind} once, as {part['type']}, url, path or base64")
        _refuse_others(where, flat, {"type", "detail", "uuid", *places, *SETTINGS[kind]})
        check_choice(f"the detail of {where}", detail := flat.get("detail") or "auto", DETAILS)
        own: dict[str, Any] = {"max_pixels": pixels_for(detail, frames.max_pixels)}
        own |= {name: flat[name] for name in SETTINGS[kind] if flat.get(name) is not None}
        given = flat[places[0]]
        is_bare = places == ["base64"] and isinstance(given, str) and not given.startswith("data:")
        source = resolve_source(where, f"data:;base64,{given}" if is_bare else given)
        if kind == "video":
            self.speech.append(replace(speech, **{name: own.pop(name) for name in SPEECH_OPTIONS & own.keys()}))
            source = list(source) if isinstance(source, np.ndarray) and source.ndim else source
            options = asdict(frames) | own if isinstance(source, list) else with_defaults(own, asdict(frames))
            self.videos.append((source, FrameOptions(**options)))
        else:
            self.images.append(ImagePart(source, FrameOptions(**own), detail == "low"))
        return {"type": kind}


def with_own_names(where: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """A video's settings, with those of qwen-vl-utils renamed."""
    renamed = {name: value for name, value in part.items() if name not in ALIASES}
    for alias, name in ALIASES.items():
        if part.get(alias) is not None:
            if renamed.get(name) not in (None, part[alias]):
                raise OptionError(f"{where} has both {alias} and {name}, which mean the same")
            renamed[name] = part[alias]
    return renamed


def _calls_in(where: str, given: Any) -> list[dict[str, Any]]:
    """A message's calls in transformers' form, which has the arguments as a dict. OpenAI's has them as a string."""
    check_type(f"the tool_calls of {where}", given, list | tuple, "a list")
    calls = []
    for index, each in enumerate(given):
        place, call = f"{where}.tool_calls[{index}]", each.to_dict() if isinstance(each, ToolCall) else each
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping):
            raise OptionError(f"{place} must be a dict with a function")
        check_text(f"the name of {place}", function.get("name"))
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise OptionError(f"the arguments of {place} are not JSON") from None
        check_json_object(f"the arguments of {place}", arguments)
        named = {"id": str(call["id"])} if call.get("id") else {}
        calls.append(named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def reasoning_in(where: str, message: Mapping[str, Any]) -> str | None:
    if (reasoning := message.get("reasoning_content")) is None:
        return None
    if not isinstance(reasoning, str) or reasoning.strip():
        check_text(f"the reasoning_content of {where}", reasoning)
    return str(reasoning)


def pixels_for(detail: str, max_pixels: int | None) -> int | None:
    return min(max_pixels or LOW_DETAIL_PIXELS, LOW_DETAIL_PIXELS) if detail == "low" else max_pixels


def with_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Some arguments exclude one another, so one that is given also sets aside the default of its rival."""
    rivals = {"num_frames": ["fps"], "fps": ["num_frames"], "messages": ["video", "question", "system"]}
    set_aside = {rival for name in rivals if own.get(name) is not None for rival in rivals[name]}
    return {name: value for name, value in defaults.items() if name not in set_aside} | dict(own)


def _refuse_others(where: str, given: Mapping[str, Any], known: set[str]) -> None:
    """OpenAI's client writes its unused fields as None or as an empty list."""
    for name, value in given.items():
        if name not in known and not (value is None or (isinstance(value, list) and not value)):
            raise OptionError(f"{name!r} in {where} is not supported")


def resolve_source(where: str, given: Any) -> Any:
    """Resolves data: and file: URLs. Nothing is ever fetched."""
    if isinstance(given, list | tuple):
        return [resolve_source(where, frame) for frame in given]
    if isinstance(given, str) and given.startswith("file://"):
        is_local = given.startswith(("file:///", "file://localhost/"))
        return url2pathname(urlsplit(given).path) if is_local else given
    if isinstance(given, bytes):
        return io.BytesIO(given)
    if not (isinstance(given, str) and given.startswith("data:")):
        return given
    _, is_base64, encoded = given.partition(";base64,")  # a browser's type can have commas: codecs=vp8,opus
    try:
        file = io.BytesIO(base64.b64decode("".join(encoded.split()), validate=True))
    except (binascii.Error, ValueError):
        is_base64 = ""
    if not is_base64:
        raise OptionError(f"the data: URL in {where} is not valid base64")
    file.name = where
    return file
