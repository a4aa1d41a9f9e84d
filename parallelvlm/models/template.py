"""Conversations as token ids. What a user wrote is always text, even where it spells a control token."""

import copy
import inspect
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from transformers import ProcessorMixin

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.models.escaping import MARK, Escaper
from parallelvlm.models.expansion import Expanded, Expander, PromptImage
from parallelvlm.models.families import Family, Inputs
from parallelvlm.models.processor_settings import sampling_rule, with_bounds
from parallelvlm.models.thinking import CLOSING, OPENING, SEPARATOR, Thinking
from parallelvlm.models.tool_calls import TAGS, Calling, CallTags, as_plain_messages
from parallelvlm.models.video_shape import HasShape
from parallelvlm.options import PromptOptions
from parallelvlm.options.tools import NO_TOOLS, ToolOptions
from parallelvlm.runtime.prompt import shared_prefix
from parallelvlm.video.frames import Rule
from parallelvlm.video.limits import Size

ANSWER = "PVLMANSWER"
LONG_TOKEN = 8  # characters: more than text has on average
Message = dict[str, Any]  # a role, a list of parts as its content, and perhaps `reasoning_content` or these:
TOOL_FIELDS = {"tool_calls", "tool_call_id"}
Turns = Sequence[tuple[str, object]]  # questions, each with its answer
# What transformers takes for itself, or gives to a template. These are not for callers to set.
RESERVED = {*inspect.signature(ProcessorMixin.apply_chat_template).parameters, "conversations", "messages"}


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
        # SmolVLM2 enlarges and tiles even a tiny image, into 150 MB.
        if len(images) > 1 and self._expander.takes_shapes:
            self.family.room_after(len(self.ids_by_shape(messages, videos, images)), is_part=True)
        return self._expand(messages, videos, images, size, by_shape=False)

    def ids_by_shape(
        self, messages: Sequence[Message], videos: Sequence[HasShape], images: Sequence[PromptImage]
    ) -> list[int]:
        """The ids of `prompt`, with no work on any pixel where the processor allows that."""
        return self._expand(messages, videos, images, None, by_shape=self._expander.takes_shapes).ids

    @property
    def _expander(self) -> Expander:
        return Expander(self.processor, self.family)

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
        with self._lock:
            expanded = self._expander.expand(text, videos, images, size, by_shape)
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
