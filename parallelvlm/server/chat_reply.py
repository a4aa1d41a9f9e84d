"""Deltas as a chat completion: the chunks of a stream, or one whole."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.choice import Delta
from parallelvlm.server.errors import ApiError
from parallelvlm.server.reply import event


class ChatReply:
    def __init__(self, request: ChatRequest, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.whole = None if request.stream else self._whole
        self._has_logprobs = request.logprobs
        self._has_usage = request.stream_options.include_usage
        self._deltas = [list[Delta]() for _ in range(request.n)]

    def add(self, delta: Delta) -> list[str]:
        """The role comes with the first text: a load generator would take a chunk of its own for the first token."""
        earlier = self._deltas[delta.index]
        written: dict[str, Any] = ({} if earlier else {"role": "assistant"}) | _written([delta])
        if calls := written.get("tool_calls"):
            first = sum(len(each.tool_calls) for each in earlier)
            written["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls, first)]
        earlier.append(delta)
        return [] if self.whole else [self._chunk([self._choice([delta]) | {"delta": written}], None)]

    def ended(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield event(error.body)
        elif self._has_usage:
            yield self._chunk([], self._usage())
        yield "data: [DONE]\n\n"

    def _whole(self) -> dict[str, Any]:
        choices = []
        for deltas in self._deltas:
            message = {"role": "assistant", **_written(deltas), "refusal": None}
            choices.append(self._choice(deltas) | {"message": message})
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> str:
        chunk = self._head | {"object": "chat.completion.chunk", "choices": choices}
        return event(chunk | {"usage": usage} if self._has_usage else chunk)

    def _choice(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        last, entries = deltas[-1], [entry for delta in deltas for entry in delta.logprobs]
        choice = {
            "index": last.index,
            "logprobs": {"content": entries, "refusal": None} if self._has_logprobs else None,
            "finish_reason": last.finish_reason,
        }
        return choice | additions(last)

    def _usage(self) -> dict[str, Any]:
        """The prompt counts once. Its later answers always reuse the first one's prefill."""
        ends = [deltas[-1] for deltas in self._deltas]
        stats = min((end.answer.stats for end in ends if end.answer), key=lambda own: own.reused_tokens)
        written = sum(end.tokens for end in ends)
        return {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": stats.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": stats.reused_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(end.reasoning_tokens for end in ends)},
        }


def additions(delta: Delta) -> dict[str, Any]:
    """What an answer has that OpenAI has no field for."""
    if not (answer := delta.answer):
        return {}
    own = {"probabilities": answer.probabilities, "transcript": [cue._asdict() for cue in answer.transcript]}
    return {name: value for name, value in own.items() if value}


def _written(deltas: Sequence[Delta]) -> dict[str, Any]:
    text, calls = "".join(delta.text for delta in deltas), [call for delta in deltas for call in delta.tool_calls]
    optional = {
        "reasoning_content": "".join(delta.reasoning for delta in deltas),
        "tool_calls": [call.to_dict() for call in calls],
    }
    return {"content": None if calls and not text else text} | {name: own for name, own in optional.items() if own}
