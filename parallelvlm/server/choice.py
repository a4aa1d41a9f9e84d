"""One of a request's `n` answers, as the deltas that a client gets. Its text ends before any stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parallelvlm import Answer, ToolCall
from parallelvlm.server.logprobs import Entry, TextLogprobs
from parallelvlm.stream import Update


@dataclass(frozen=True)
class Delta:
    index: int
    text: str
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Entry] = ()
    finish_reason: str | None = None
    answer: Answer | None = None  # this and the counts come with the finish reason
    tokens: int = 0
    reasoning_tokens: int = 0


class Choice:
    """A `Listener`, so it runs on the engine's thread, and no pass is wasted after a stop string."""

    def __init__(
        self,
        index: int,
        stops: Sequence[str],
        tokenizer: Any,
        send: Callable[[Delta | Exception], object],
        logprobs: TextLogprobs | None = None,
    ) -> None:
        self._index, self._stops, self._tokenizer, self._send = index, stops, tokenizer, send
        self._logprobs = logprobs
        self._held = ""  # text that may be the start of a stop string
        self._length = self._calls = 0  # how much text and how many calls have been sent

    def __call__(self, update: Update) -> bool:
        try:
            if update.error:
                raise update.error
            delta = self._delta(update)
            self._length += len(delta.text)
            self._calls += len(delta.tool_calls)
            if self._logprobs:
                delta = replace(delta, logprobs=self._logprobs.take(update.stream, self._length, bool(delta.answer)))
        except Exception as error:
            self._send(error)
            return False
        if delta.text or delta.reasoning or delta.tool_calls or delta.answer or delta.logprobs:
            self._send(delta)
        return not delta.answer

    def _delta(self, update: Update) -> Delta:
        stream, text = update.stream, self._held + update.text
        delta = Delta(self._index, text, update.reasoning, update.tool_calls)
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            end, start = min(found)  # the first to be complete, so that it does not matter how the text was cut
            tokens = self._tokens_before(stream.token_ids, len(text) - end)
            stream.close()
            stopped = stream.written.skipped + self._length + end
            calls = sum(place < stopped for place in stream.written.call_places)
            delta = replace(delta, text=text[:start], tool_calls=stream.tool_calls[self._calls : calls])
            delta = replace(delta, finish_reason="tool_calls" if calls else "stop", tokens=tokens)
        elif update.has_ended:
            reason = stream.answer.finish_reason
            reason = "tool_calls" if reason == "stop" and stream.answer.tool_calls else reason
            delta = replace(delta, finish_reason=reason, tokens=len(stream.token_ids))
        else:
            begun = (length for stop in self._stops for length in range(len(stop)) if text.endswith(stop[:length]))
            ready = len(text) - max(begun, default=0)
            self._held = text[ready:]
            return replace(delta, text=text[:ready])
        return replace(delta, answer=stream.answer, reasoning_tokens=stream.written.reasoning_tokens)

    def _tokens_before(self, ids: list[int], surplus: int) -> int:
        """How many tokens it took to complete the stop string. Its pass may have emitted `surplus` more characters."""

        def text(count: int) -> str:
            return str(
                self._tokenizer.decode(ids[:count], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )

        whole, count = text(len(ids)), len(ids)
        while count > 1 and text(count - 1).startswith(whole[: len(whole) - surplus]):
            count -= 1
        return count
