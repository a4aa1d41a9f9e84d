"""OpenAI's two ways to ask. A response is a chat completion with another body and another reply."""

from typing import Any

from parallelvlm import Stream
from parallelvlm.decoder import chooser_of, streams_of
from parallelvlm.server.chat_reply import ChatReply
from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.completion import Completion, Work
from parallelvlm.server.media import Media
from parallelvlm.server.reply import Reply
from parallelvlm.server.responses_reply import ResponsesReply
from parallelvlm.server.responses_request import ResponsesRequest


class ChatCompletion(Completion[ChatRequest]):
    def _parse(self, body: bytes) -> tuple[ChatRequest, Reply]:
        request = ChatRequest.parse(body)
        return request, ChatReply(request, self._service.options.served_model_name)

    async def _prepare(self, request: ChatRequest) -> Work:
        service, scope = self._service, request.scope(self._client)
        request.check()
        options = [request.generation(index, service.options.max_new_tokens) for index in range(request.n)]
        prompting: dict[str, Any] = request.prompt_options(service.template) | {"cache_salt": scope}
        media = Media(request, service, scope)
        await media.locate()

        def streams() -> list[Stream]:
            asked = [message.for_decoder({}) for message in request.messages if message.content]
            chooser = chooser_of(service.decoder, asked, frame_model=service.options.scoring.frame_model, **prompting)
            return streams_of(service.decoder, options, **prompting, **request.tool_options, **media.read(chooser))

        kind = "videos" if media.has_video_files else "pictures" if media else "text"
        return Work(kind, streams, request.stop, request.logprobs)


class ResponsesCompletion(ChatCompletion):
    def _parse(self, body: bytes) -> tuple[ChatRequest, Reply]:
        request = ResponsesRequest.parse(body)
        return request.as_chat(), ResponsesReply(request, self._service.options.served_model_name)
