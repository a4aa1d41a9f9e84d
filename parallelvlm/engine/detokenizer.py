"""From an answer's tokens to pieces of text."""

from collections.abc import Sequence
from typing import Any

from parallelvlm.answer import ToolCall
from parallelvlm.models.thinking import Thinking
from parallelvlm.models.tool_calls import Calling


class Detokenizer:
    """Holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Any, lead: str = "") -> None:
        """`lead` is how the tokens will begin, and is left out."""
        self._tokenizer, self._lead = tokenizer, lead
        self.text = ""  # given out so far
        self._context = self._done = 0  # tokens from `_context` to `_done` are decoded again, for their spacing

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def piece(self, ids: Sequence[int], final: bool) -> str:
        """The new text in `ids`, which is the whole answer so far."""
        piece = self._decode(ids[self._context :])[len(self._decode(ids[self._context : self._done])) :]
        if not piece or (piece.endswith("\ufffd") and not final):
            return ""
        self._context, self._done = self._done, len(ids)
        piece, self._lead = piece[len(self._lead) :], self._lead[len(piece) :]
        self.text += piece
        return piece


class AnswerText:
    """Keeps the reasoning and the calls to tools apart from the text. None has the whitespace next to a tag."""

    def __init__(
        self, tokenizer: Any, thinking: Thinking | None, lead: str = "", calling: Calling | None = None
    ) -> None:
        self._tokenizer, self._thinking, self._calling = tokenizer, thinking, calling
        self._of_reasoning, self._of_text = Detokenizer(tokenizer), Detokenizer(tokenizer, lead)
        self.reasoning: str | None = None  # these five only ever grow at their ends
        self.text = ""
        self.calls: list[ToolCall] = []
        self.call_places: list[int] = []  # for each call, how many characters the text's tokens spell before it
        self.text_places: list[int] = []  # where in the answer the text's tokens are
        self.skipped = len(lead)  # how many characters those tokens spell before the text
        self.reasoning_tokens = 0
        self._text_ids: list[int] = []
        self._sorted = 0  # how many tokens are known to be reasoning, text or a call
        self._held = ""  # whitespace, which is dropped if only calls follow it

    def piece(self, ids: Sequence[int], final: bool) -> str:
        """The new text in `ids`, which is the whole answer so far."""
        end = self._read_reasoning(ids, final)
        if end is None:
            return ""
        self._sorted = max(self._sorted, end)
        self._sort(ids, final)
        piece = self._held + self._of_text.piece(self._text_ids, final)
        if (end or self.calls) and not self.text:
            stripped = piece.lstrip("\n")
            piece, self.skipped = stripped, self.skipped + len(piece) - len(stripped)
        if self._calling and (self.calls or not final):
            piece, self._held = piece.rstrip(), piece[len(piece.rstrip()) :]
        self.text += piece
        return piece

    def _read_reasoning(self, ids: Sequence[int], final: bool) -> int | None:
        """Returns where it ends, or None while it goes on. A model may end with a call and never close its thought."""
        if not self._thinking or (end := self._thinking.end(ids)) == 0:
            return 0
        stop = len(ids) if end is None else end - 1
        if end is None and (tags := self._calling and self._calling.tags) and tags.opening in ids:
            if final and tags.closing in ids[-2:]:
                stop = end = ids.index(tags.opening)
            elif not final:  # it may be only thinking about the tag
                stop = ids.index(tags.opening)
        if not self.text:
            has_opening = self._thinking.opening in ids[:1]
            self._of_reasoning.piece(ids[has_opening:stop], final or end is not None)
            self.reasoning = self._of_reasoning.text.strip()
        self.reasoning_tokens = len(ids) if end is None else end
        return end

    def _sort(self, ids: Sequence[int], final: bool) -> None:
        """Takes each new token for text or for a part of a call. A call that is malformed or cut off is text."""
        while (start := self._sorted) < len(ids):
            stop, call = start + 1, None
            if (calling := self._calling) and not calling.tags:
                if not final:
                    return
                stop, call = len(ids), calling.read(self._tokenizer, ids[start:])
            elif calling and calling.tags and ids[start] == calling.tags.opening:
                if calling.tags.closing in ids[start:]:
                    stop = ids.index(calling.tags.closing, start) + 1
                    call = calling.read(self._tokenizer, ids[start + 1 : stop - 1])
                elif not final:
                    return
            if call:
                self.calls.append(call)
                self.call_places.append(len(Detokenizer(self._tokenizer).piece(self._text_ids, True)))
            else:
                self._text_ids += ids[start:stop]
                self.text_places += range(start, stop)
            self._sorted = stop
