"""The body of a request to `/v1/responses`, and the chat completion request that asks the same."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from parallelvlm.prompts.messages import MAX_MESSAGES
from parallelvlm.server.body import HARMLESS, Effort, OpenAiBody
from parallelvlm.server.chat_request import AllowedTools, ChatRequest, NamedSchema, ResponseFormat, ToolChoice
from parallelvlm.server.parts import (
    CalledFunction,
    Content,
    Detail,
    Function,
    ImagePart,
    Message,
    Part,
    Refusal,
    Text,
    Tool,
    ToolCall,
    Uuid,
    VideoPart,
    or_text,
)

LOGPROBS = "message.output_text.logprobs"  # all else that `include` can name belongs to OpenAI's hosted tools


class InputText(Content):
    IGNORED = {*Content.IGNORED, "annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class InputImage(Content):
    type: Literal["input_image"]
    image_url: str = ""
    detail: Detail = "auto"
    uuid: Uuid | None = None


class InputVideo(VideoPart):
    type: Literal["input_video"]  # type: ignore[assignment]


AnyInput = InputText | Refusal | InputImage | InputVideo
Inputs = list[Annotated[AnyInput, Field(discriminator="type")]]
TextOrInputs = Annotated[Inputs, or_text(lambda text: [{"type": "input_text", "text": text}], Inputs)]


def _as_part(given: AnyInput) -> Text | Refusal | ImagePart | VideoPart:
    if isinstance(given, InputImage):
        address = {"url": given.image_url, "detail": given.detail}
        return ImagePart.model_validate({"type": "image_url", "image_url": address, "uuid": given.uuid})
    return Text(type="text", text=given.text) if isinstance(given, InputText) else given


class Item(Part):
    IGNORED = {"id", "status", "phase", "parsed_arguments", "encrypted_content"}  # this server encrypts nothing


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOrInputs = []


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class ResultItem(Item):
    IGNORED = {*Item.IGNORED, "name"}

    type: Literal["function_call_output"]
    call_id: str | None = None
    output: TextOrInputs = []


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: list[InputText] = []
    content: list[InputText] = []


AnyItem = MessageItem | CallItem | ResultItem | ReasoningItem
Items = list[
    Annotated[
        AnyItem,
        Field(discriminator="type"),
        BeforeValidator(lambda given: {"type": "message"} | given if isinstance(given, dict) else given),
    ]
]


class FunctionTool(Function):
    OFF = {"defer_loading": (False,), "async": (False,)}

    type: Literal["function"]

    @property
    def for_chat(self) -> Tool:
        return Tool(type="function", function=Function(**self.model_dump(exclude={"type"}, exclude_unset=True)))


class ChosenTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FunctionTool] = []


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Part):
    OFF = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat.model_validate({"type": "text"})


class Reasoning(Part):
    IGNORED = {"summary", "generate_summary"}  # a reply has the reasoning itself
    OFF = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class ResponsesRequest(OpenAiBody):
    """The server stores nothing, so `previous_response_id`, `conversation` and `background` are refused."""

    IGNORED = {*HARMLESS, "stream_options", "max_tool_calls"}  # the last counts only OpenAI's hosted tools
    OFF = {"background": (False,), "truncation": ("disabled",)}

    input: Annotated[Items, or_text(lambda text: [{"role": "user", "content": text}], Items)] = Field(
        max_length=MAX_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] = []
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: list[FunctionTool] = []
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[FunctionTool | ChosenTools, Field(discriminator="type")]
    ) = "auto"

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name) for name in self.model_fields_set & OpenAiBody.model_fields.keys()}
        wanted = self.text.format
        return ChatRequest.model_construct(
            **shared,
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            logprobs=LOGPROBS in self.include or bool(self.top_logprobs),
            response_format=ResponseFormat(
                type=wanted.type, json_schema=wanted if wanted.type == "json_schema" else None
            ),
            reasoning_effort=self.reasoning.effort,
            tools=[tool.for_chat for tool in self.tools],
            tool_choice=self._tool_choice(),
        )

    def _tool_choice(self) -> Any:
        if isinstance(choice := self.tool_choice, ChosenTools):
            allowed = AllowedTools(mode=choice.mode, tools=[tool.for_chat for tool in choice.tools])
            return ToolChoice(type="allowed_tools", allowed_tools=allowed)
        return choice if isinstance(choice, str) else ToolChoice(type="function", function=choice.for_chat.function)

    def _messages(self) -> list[Message]:
        """An answer is several items and one message."""
        messages = (
            [Message.model_validate({"role": "system", "content": self.instructions})] if self.instructions else []
        )
        for item in self.input:
            own, last = _as_message(item), messages[-1] if messages else None
            if last and last.role == own.role == "assistant":
                gap = [Text(type="text", text="\n\n")] if last.content and own.content else []
                last.content = [*last.content, *gap, *own.content]
                last.tool_calls = [*last.tool_calls, *own.tool_calls]
                last.reasoning = "\n\n".join(filter(None, (last.reasoning, own.reasoning))) or None
            else:
                messages.append(own)
        return messages


def _as_message(item: AnyItem) -> Message:
    if isinstance(item, CallItem):
        call = ToolCall(id=item.call_id, function=CalledFunction(name=item.name, arguments=item.arguments))
        return Message(role="assistant", tool_calls=[call])
    if isinstance(item, ResultItem):
        return Message.model_construct(role="tool", tool_call_id=item.call_id, content=list(map(_as_part, item.output)))
    if isinstance(item, ReasoningItem):
        return Message(role="assistant", reasoning="".join(part.text for part in item.content or item.summary))
    return Message.model_construct(role=item.role, content=list(map(_as_part, item.content)))
