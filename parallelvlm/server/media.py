"""A request's messages as the decoder takes them, with their videos and images counted against the limits."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from parallelvlm.messages import MAX_MEDIA, pixels_for, resolve_source, with_defaults
from parallelvlm.options import FrameOptions
from parallelvlm.server.errors import ApiError
from parallelvlm.server.fetch import Fetcher, local_file
from parallelvlm.server.options import ServerOptions
from parallelvlm.server.protocol import ChatRequest, ImagePart, Text, Url, VideoPart
from parallelvlm.video import open_video
from parallelvlm.video.load import read_picture, reading_frames
from parallelvlm.video.source import Source

MAX_PICTURE_PIXELS = 1 << 28  # in all of a request's images. A few bytes of PNG can declare a hundred million
FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form: the frames follow, with commas between them
Medium = ImagePart | VideoPart


def _address(part: Medium) -> Url:
    return part.image_url if isinstance(part, ImagePart) else part.video_url


def _place(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


def _media(request: ChatRequest) -> Iterator[tuple[str, Medium]]:
    for number, message in enumerate(request.messages):
        yield from ((_place(number, at), part) for at, part in enumerate(message.content) if not isinstance(part, Text))


class Media:
    """Of one request. `locate` waits for the network, and `read` then works on a thread."""

    def __init__(self, request: ChatRequest, options: ServerOptions) -> None:
        self._request, self._options, self._parts = request, options, dict(_media(request))
        asked = request.media_io_kwargs.video.model_dump(exclude_none=True)
        self._frame_options = FrameOptions(**with_defaults(asked, asdict(options.frames)))
        self._sources: dict[str, Any] = {}
        self._frames = self._pixels = 0  # so far
        if asked.get("num_frames", 0) > options.max_frames:
            problem = f"num_frames is more than this server's limit of {options.max_frames}"
            raise ApiError(400, problem, "media_io_kwargs.video.num_frames")
        if len(self._parts) > (most := min(options.max_frames, MAX_MEDIA)):
            raise ApiError(400, f"the messages have {len(self._parts):,} videos and images; the limit is {most}")

    async def locate(self, fetcher: Fetcher) -> None:
        for where, part in self._parts.items():
            if (url := _address(part).url).startswith("data:"):
                self._sources[where] = url
            elif url.startswith("file:"):
                self._sources[where] = local_file(url, where, self._options)
            elif url.lower().startswith(("http://", "https://")):
                self._sources[where] = await fetcher.fetch(url, where)
            else:
                raise ApiError(400, f"the URL in {where} must start with data:, file:, http: or https:", where)

    def read(self) -> dict[str, Any]:
        """The decoder's arguments for the prompt. They can be used several times."""
        messages = [
            {
                "role": message.role,
                "content": [self._part(_place(number, at), part) for at, part in enumerate(message.content)],
            }
            for number, message in enumerate(self._request.messages)
        ]
        is_one_video = [type(part) for part in self._parts.values()] == [VideoPart]
        return {"messages": messages, **(asdict(self._options.redundancy) if is_one_video else {})}

    def _part(self, where: str, part: Text | Medium) -> dict[str, Any]:
        if isinstance(part, Text):
            return part.model_dump()
        source, detail = self._sources.pop(where), _address(part).detail
        if isinstance(part, ImagePart):
            self._count(1)
            return {"type": "image", "image": self._picture(where, source, detail)}
        options = replace(self._frame_options, max_pixels=pixels_for(detail, self._frame_options.max_pixels))
        if isinstance(source, str) and source.startswith(FRAME_LIST):
            self._count(source.count(","))
            frames = [self._picture(where, FRAME_LIST + frame, detail) for frame in source.split(",")[1:]]
            asked = self._request.media_io_kwargs.video.model_dump(exclude_none=True)  # else a list is used whole
            return {"type": "video", "video": frames, **asked, "max_pixels": options.max_pixels}
        with reading_frames():
            video = open_video(Source(resolve_source(where, source), is_fixed=True), options)
        self._count(len(video.timestamps))
        return {"type": "video", "video": video, **asdict(options)}

    def _picture(self, where: str, source: Any, detail: str) -> Any:
        picture = read_picture(resolve_source(where, source))
        self._pixels += picture.shape[0] * picture.shape[1]
        if self._pixels > MAX_PICTURE_PIXELS:
            raise ApiError(400, f"with {where}, the images are over the limit of {MAX_PICTURE_PIXELS:,} pixels", where)
        return read_picture(picture, pixels_for(detail, self._options.frames.max_pixels))

    def _count(self, frames: int) -> None:
        self._frames += frames
        if self._frames > self._options.max_frames:
            problem = f"the request has at least {self._frames:,} frames; the limit is {self._options.max_frames}"
            raise ApiError(400, problem, "messages")
