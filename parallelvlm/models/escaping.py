"""Keeps a caller's text from becoming control tokens.

A mark stands for each while the chat template and the processor run, and is then tokenised as the text that it hid.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

MARK = re.compile(r"PVLMLITERAL(\d+)X")
OWN_PREFIX = "PVLM"  # of all our marks. It is escaped too, so no text can pass for one
BEGUN_TOKEN = r"<(?=[^<>\s]{0,40}\Z)"  # the next part of the message, or the template, might complete it


class Escaper:
    def __init__(self, processor: Any, tool_tags: Collection[str]) -> None:
        self._tokenizer = processor.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._added_ids = set(added)
        controls = {token.content for token in added.values() if token.special}
        controls |= {str(processor.image_token), str(processor.video_token), OWN_PREFIX}
        everything = {*controls, *tool_tags, *(token.content for token in added.values()), "<"}
        self._hidden = sorted(everything)
        self._in_text = _any_of(controls, BEGUN_TOKEN)
        self._beside_tools = _any_of({*controls, *tool_tags}, BEGUN_TOKEN)
        self._in_data = _any_of(everything)

    def _escape(self, pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(lambda match: f"PVLMLITERAL{self._hidden.index(match[0])}X", text)

    def text(self, text: str, has_tools: bool = False) -> str:
        """Escapes a message's text.

        A tag that is not special, such as `<think>`, keeps its meaning for the template.
        """
        return self._escape(self._beside_tools if has_tools else self._in_text, text)

    def data(self, value: Any) -> Any:
        """A tool's definition, a call or a result, which a template puts between tags. No added token comes of it."""
        if isinstance(value, dict):
            return {self.data(name): self.data(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(inner) for inner in value]
        return self._escape(self._in_data, value) if isinstance(value, str) else value

    def restored(self, ids: list[int]) -> list[int]:
        """A tokenizer works on the runs between added tokens one by one, so a run can be redone alone."""
        restored = []
        for _, group in groupby(ids, self._added_ids.__contains__):
            run = list(group)
            escaped = self._tokenizer.decode(run, clean_up_tokenization_spaces=False)
            text, count = MARK.subn(lambda match: self._hidden[int(match[1])], escaped)
            restored += self._plain_ids(text) if count else run
        return restored

    def _plain_ids(self, text: str) -> list[int]:
        backend = self._tokenizer.backend_tokenizer
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = backend.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for word, _ in words for token in backend.model.tokenize(word)]


def _any_of(texts: Collection[str], *patterns: str) -> re.Pattern[str]:
    return re.compile("|".join([*map(re.escape, sorted(texts, key=len, reverse=True)), *patterns]))
