"""Deltas as a response of `/v1/responses`. The whole response is what the last event of its stream carries."""

import time
import uuid
from typing import Any, NamedTuple

from parallelvlm import ToolCall
from parallelvlm.server.chat_reply import additions
from parallelvlm.server.choice import Delta
from parallelvlm.server.errors import ApiError
from parallelvlm.server.logprobs import Entry
from parallelvlm.server.reply import event
from parallelvlm.server.responses_request import ResponsesRequest

Json = dict[str, Any]
ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "tools", "tool_choice"}


class TextKind(NamedTuple):
    """An item of the output that is written piece by piece, in one part."""

    prefix: str  # of its id
    item: Json
    part: Json


REASONING = TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
MESSAGE = TextKind("msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponsesReply:
    def __init__(self, request: ResponsesRequest, model: str) -> None:
        self.whole = None if request.stream else self._whole
        self._output = list[Json]()
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **request.model_dump(include=ECHOED),
        }
        self._open: TextKind | None = None  # of the last item, while it is being written
        self._events, self._count = list[str](), 0
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def add(self, delta: Delta) -> list[str]:
        if delta.reasoning:
            self._write(REASONING, delta.reasoning, None)
        is_empty = delta.answer and not (delta.answer.text or delta.answer.tool_calls or delta.answer.reasoning)
        if delta.text or delta.logprobs or is_empty:
            self._write(MESSAGE, delta.text, list(delta.logprobs))
        for call in delta.tool_calls:
            self._call(call)
        if delta.answer:
            self._finish(delta)
        return self._taken()

    def ended(self, error: ApiError | None) -> list[str]:
        if error:
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            self._emit("failed", response=self._response)
        return self._taken()

    def _whole(self) -> Json:
        return self._response

    def _taken(self) -> list[str]:
        events, self._events = self._events, []
        return events

    def _emit(self, name: str, /, **fields: Any) -> None:
        if not self.whole:
            self._events.append(
                event({"type": f"response.{name}", "sequence_number": self._count, **fields}, f"response.{name}")
            )
            self._count += 1

    def _emit_on_item(self, name: str, /, **fields: Any) -> None:
        self._emit(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _begin_item(self, prefix: str, item: Json) -> None:
        self._end_text("completed")
        self._output.append({"id": _new_id(prefix), "status": "in_progress", **item})
        self._emit("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, status: str) -> None:
        self._output[-1]["status"] = status
        self._emit("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _write(self, kind: TextKind, text: str, logprobs: list[Entry] | None) -> None:
        scored = {} if logprobs is None else {"logprobs": logprobs}
        if self._open is not kind:
            self._begin_item(kind.prefix, kind.item | {"content": []})
            self._open = kind
            part: Json = kind.part | {"text": ""} | {name: [] for name in scored}
            self._output[-1]["content"].append(part)
            self._emit_on_item("content_part.added", content_index=0, part=part)
        part = self._output[-1]["content"][0]
        for name, more in {"text": text, **scored}.items():
            part[name] += more
        self._emit_on_item(f"{part['type']}.delta", content_index=0, delta=text, **scored)

    def _end_text(self, status: str) -> None:
        if self._open:
            self._open, part = None, self._output[-1]["content"][0]
            written = {name: part[name] for name in part.keys() & {"text", "logprobs"}}
            self._emit_on_item(f"{part['type']}.done", content_index=0, **written)
            self._emit_on_item("content_part.done", content_index=0, part=part)
            self._end_item(status)

    def _call(self, call: ToolCall) -> None:
        self._begin_item("fc", {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        arguments = self._output[-1]["arguments"] = call.to_dict()["function"]["arguments"]
        self._emit_on_item("function_call_arguments.delta", delta=arguments)
        self._emit_on_item("function_call_arguments.done", name=call.name, arguments=arguments)
        self._end_item("completed")

    def _finish(self, last: Delta) -> None:
        assert last.answer
        stats, status = last.answer.stats, "incomplete" if last.finish_reason == "length" else "completed"
        self._end_text(status)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": last.tokens,
            "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + last.tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage, **additions(last)}
        self._emit(status, response=self._response)
