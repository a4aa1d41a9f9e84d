"""What the bodies of requests are made of: messages, their media, and tools. Whatever is not known here is refused."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from parallelvlm.options import MAX_FRAMES, FrameOptions
from parallelvlm.options.declaring import Declaration, Options, declarations
from parallelvlm.options.processor import MAX_ENLARGED

NO_LIMIT = -1  # vLLM's


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[set[str]] = set()  # fields that cannot change an answer
    OFF: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # and those that cannot at these values

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        """Clients write a field that they do not use as null, or as an empty list."""
        if type(given) is not dict:
            return given
        used = ((name, value) for name, value in given.items() if name not in cls.IGNORED)
        return {name: value for name, value in used if value not in (None, [], *cls.OFF.get(name, ()))}

    def served(self, kind: type[Options]) -> dict[str, Any]:
        """The `served` options of a class that the client has set here."""
        names = (name for name, declared in declarations(kind).items() if declared.served)
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


SomePart = TypeVar("SomePart", bound=Part)


def _checked(name: str, declared: Declaration, value: Any) -> Any:
    declared.kind.check(name, value)
    return value


def serving(*kinds: type[Options]) -> Callable[[type[SomePart]], type[SomePart]]:
    """Gives a model a field for each `served` option of these classes. One that a client leaves out is None."""
    added: dict[str, Any] = {
        name: (Annotated[declared.annotation, AfterValidator(partial(_checked, name, declared))], None)
        for kind in kinds
        for name, declared in declarations(kind).items()
        if declared.served
    }
    return lambda model: create_model(model.__name__, __base__=model, **added)


def or_text(wrap: Callable[[str], Any], otherwise: Any) -> BeforeValidator:
    """Lets a field also be a bare string, which `wrap` turns into the long form."""
    return BeforeValidator(
        lambda given: wrap(given) if isinstance(given, str) else given, json_schema_input_type=str | otherwise
    )


Detail = Literal["auto", "low", "high", "original"]
Uuid = Annotated[str, Field(min_length=1, max_length=256)]


class Content(Part):
    IGNORED = {"prompt_cache_breakpoint", "cache_control"}


class Sized(Content):
    """qwen-vl-utils has its settings beside a part's address, and vLLM's users also put them in it."""

    min_pixels: int | None = Field(default=None, ge=1, le=MAX_ENLARGED)
    max_pixels: int | None = Field(default=None, ge=1, le=2**40)


class Sampled(Sized):
    total_pixels: int | None = Field(default=None, ge=1)
    nframes: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    fps: float | None = Field(default=None, gt=0)
    sample_fps: float | None = Field(default=None, gt=0)
    video_start: float | None = Field(default=None, ge=0)
    video_end: float | None = Field(default=None, ge=0)


class ImageUrl(Sized):
    url: str = ""  # a part with a `uuid` that the server knows needs none
    detail: Detail = "auto"


class VideoUrl(ImageUrl, Sampled):
    pass


class Text(Content):
    type: Literal["text"]
    text: str


class Refusal(Content):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Sized):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, or_text(lambda url: {"url": url}, ImageUrl)] = ImageUrl()
    uuid: Uuid | None = None

    @property
    def address(self) -> ImageUrl:
        return self.image_url


class VideoPart(Sampled):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, or_text(lambda url: {"url": url}, VideoUrl)] = VideoUrl()
    uuid: Uuid | None = None

    @property
    def address(self) -> ImageUrl:
        return self.video_url


class CalledFunction(Part):
    IGNORED = {"parsed_arguments"}  # the `openai` client adds it to a reply, which is then often sent back

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Part):
    IGNORED = {"index"}  # from the chunks that a client has put it together from

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


Parts = list[Annotated[Text | Refusal | ImagePart | VideoPart, Field(discriminator="type")]]


class Message(Part):
    IGNORED = {"name", "parsed", "annotations", "provider_specific_fields"}  # no template shows a name

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, or_text(lambda text: [{"type": "text", "text": text}], Parts)] = []
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    def for_decoder(self, media: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
        """`media` has what stands for its videos and images, by their places."""
        texts = {at: part.text for at, part in enumerate(self.content) if isinstance(part, Text | Refusal)}
        parts = [media.get(at) or {"type": "text", "text": texts.get(at, "")} for at in range(len(self.content))]
        return {
            "role": self.role,
            "content": parts or self.refusal or "",
            "reasoning_content": self.reasoning if self.reasoning_content is None else self.reasoning_content,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }


class Function(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


@serving(FrameOptions)
class Frames(Part):
    """What to take of the request's videos. For their speech, a client can name no file and no model."""

    OFF = {"do_sample_frames": (False,)}  # a list of frames is used whole

    transcript: Literal["auto", "subtitles", "none"] | None = None
    language: str | None = Field(default=None, max_length=64)
    # These three place a list of frames in the video that they are from.
    frames_indices: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = None
    total_num_frames: int | None = Field(default=None, ge=1, le=2**31)
    duration: float | None = Field(default=None, ge=0, le=1e9)
    _is_unlimited: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _without_no_limit(cls, given: Any, validate: Callable[[Any], "Frames"]) -> "Frames":
        lifted = [name for name in ("num_frames", "fps") if type(given) is dict and given.get(name) == NO_LIMIT]
        frames = validate(given | dict.fromkeys(lifted) if lifted else given)
        frames._is_unlimited = bool(lifted)  # noqa: SLF001 - it is this class's own
        return frames

    @property
    def is_unlimited(self) -> bool:
        """A count of -1 sets the server's default aside, and leaves the choice to the model."""
        return self._is_unlimited

    @property
    def placing(self) -> list[str]:
        """The names of the given fields that place a list of frames."""
        return sorted(self.model_fields_set & {"frames_indices", "total_num_frames", "duration"})


class MediaOptions(Part):
    video: Frames = Frames()
