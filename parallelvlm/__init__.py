"""Answers questions about videos token for token as the model would, decoded several times faster."""

from importlib import import_module
from typing import TYPE_CHECKING

from parallelvlm.answer import Answer, Cue, Logprob, Progress, Stats, ToolCall
from parallelvlm.errors import Cancelled, ParallelVLMError, VideoError
from parallelvlm.index.hits import Hit
from parallelvlm.live.events import Event
from parallelvlm.locating.shapes import Location

if TYPE_CHECKING:
    from parallelvlm.chat import Chat
    from parallelvlm.decoder import VideoSpecDecoder
    from parallelvlm.index.video_index import VideoIndex
    from parallelvlm.live.watch import Live
    from parallelvlm.stream import Stream
    from parallelvlm.video import Video, load_video

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Cancelled",
    "Chat",
    "Cue",
    "Event",
    "Hit",
    "Live",
    "Location",
    "Logprob",
    "ParallelVLMError",
    "Progress",
    "Stats",
    "Stream",
    "ToolCall",
    "Video",
    "VideoError",
    "VideoIndex",
    "VideoSpecDecoder",
    "load_video",
]

# PyTorch and transformers take seconds to import, so these load on first use.
_LAZY = {
    "Chat": "chat",
    "Live": "live.watch",
    "Stream": "stream",
    "Video": "video",
    "VideoIndex": "index.video_index",
    "VideoSpecDecoder": "decoder",
    "load_video": "video",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
