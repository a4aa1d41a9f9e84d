"""What can be watched, and how each kind is opened."""

import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
from av.container import InputContainer
from av.format import Flags

from parallelvlm.errors import VideoError, printable, system_reason
from parallelvlm.live.address import as_url, ffmpeg_options, is_address, public_name
from parallelvlm.live.files import GrowingFile, Pipe, SharedFile, is_growing
from parallelvlm.options.live import WatchOptions
from parallelvlm.video.container import DECODER_OPTIONS, open_container
from parallelvlm.video.crop import Crop, read_crop
from parallelvlm.video.source import Source, can_seek

TIMEOUT_SECONDS = 10  # without a packet, after which a connection is made anew
HTTP_TIMEOUT_SECONDS = 30  # HLS is silent from one segment to the next
PROBE_SECONDS = 5  # to learn whether an HTTP address has a finished video
READ_ERRORS = (av.FFmpegError, OSError, VideoError, IndexError)  # the last is PyAV's, if a stream appears midway
SHORT_PROBE = {"analyzeduration": "500000", "fpsprobesize": "0"}  # FFmpeg would first gather five seconds
NO_PROTOCOL = {"protocol_whitelist": "none"}


def _open(given: Any, options: Mapping[str, str], **arguments: Any) -> InputContainer:
    container_options = {**SHORT_PROBE, **options}
    container: InputContainer = av.open(
        given, "r", options=DECODER_OPTIONS, container_options=container_options, metadata_errors="ignore", **arguments
    )
    return container


def has_stamps(container: InputContainer) -> bool:
    """Whether its timestamps are real. For Motion JPEG and for bare H.264, FFmpeg makes them up."""
    name = container.format.name
    return not (Flags.no_timestamps in Flags(container.format.flags) or name == "image2pipe" or name.endswith("_pipe"))


def video_stream(container: InputContainer, name: str) -> av.VideoStream:
    if not container.streams.video:
        raise VideoError(f"{name} has no video")
    stream = container.streams.best("video") or container.streams.video[0]
    assert isinstance(stream, av.VideoStream)
    return stream


class LiveSource:
    is_finished = False  # a recording, which can be read at any pace and many times over
    reconnects = False
    backlog_bytes = 0  # at its start, which are not watched
    crop: Crop | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, stop: threading.Event) -> AbstractContextManager[InputContainer]:
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        """FFmpeg's whole message has the address in it, with any password."""
        if isinstance(error, av.error.ExitError | TimeoutError):
            return "it sends nothing"
        if isinstance(error, av.error.InvalidDataError):
            return "what it sends is not a video"
        if isinstance(error, av.FFmpegError):
            return str(error.strerror).lower()
        return system_reason(error).removeprefix(f"{self.name} ")


AnySource = str | os.PathLike[str] | int | BinaryIO | LiveSource


class Recording(LiveSource):
    """A finished file."""

    is_finished = True

    def __init__(self, file: Source, name: str | None) -> None:
        super().__init__(name or file.name)
        self._file, self._reading = file, threading.Lock()
        with open_container(file) as container:
            self.crop = read_crop(file, video_stream(container, file.name))

    def open(self, stop: threading.Event) -> AbstractContextManager[InputContainer]:
        if isinstance(place := self._file.place, Path):
            return open_container(self._file)
        return open_container(Source(cast(BinaryIO, SharedFile(place, self._reading))))


class GrowingRecording(LiveSource):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(name)
        self._path, self.backlog_bytes = path, path.stat().st_size

    @contextmanager
    def open(self, stop: threading.Event) -> Iterator[InputContainer]:
        """A recorder that starts its file anew is followed there, as a camera that is back would be."""
        with self._path.open("rb", 0) as file:
            growing = GrowingFile(self._path, file, stop)
            try:
                with _open(growing, NO_PROTOCOL) as container:
                    yield container
            finally:
                self.reconnects, self.backlog_bytes = growing.was_replaced, 0


class PipeSource(LiveSource):
    def __init__(self, given: Path | BinaryIO, name: str) -> None:
        super().__init__(name)
        self._given = given

    @contextmanager
    def open(self, stop: threading.Event) -> Iterator[InputContainer]:
        with ExitStack() as stack:
            file = self._given
            if isinstance(file, Path):  # without O_NONBLOCK, this would wait for a writer
                file = stack.enter_context(io.FileIO(os.open(file, os.O_RDONLY | os.O_NONBLOCK)))
            yield stack.enter_context(_open(Pipe(file, stop), NO_PROTOCOL))


class NetworkSource(LiveSource):
    reconnects = True

    def __init__(self, address: str, options: WatchOptions) -> None:
        super().__init__(options.name or public_name(address))
        self._url = as_url(address)
        self._options = ffmpeg_options(self._url, self.name, options.verify_tls)
        self._is_http = self._url.startswith("http")
        self._checks_certificate = options.verify_tls and self._url.partition("://")[0].endswith("s")
        self.is_finished = self._is_http and self._has_an_end()

    def _has_an_end(self) -> bool:
        """One that cannot be reached now is taken for a camera."""
        with suppress(*READ_ERRORS), _open(self._url, self._options, timeout=PROBE_SECONDS) as container:
            if container.format.name == "hls":
                return container.duration is not None
            return (container.size or 0) > 0 and has_stamps(container)
        return False

    def open(self, stop: threading.Event) -> InputContainer:
        return _open(self._url, self._options, timeout=HTTP_TIMEOUT_SECONDS if self._is_http else TIMEOUT_SECONDS)

    def explain(self, error: Exception) -> str:
        if self._checks_certificate and getattr(error, "errno", None) == errno.EIO:
            return "the connection failed, perhaps on its certificate, which verify_tls checks"
        return super().explain(error)


class LocalCamera(LiveSource):
    reconnects = True  # it may be unplugged for a while

    def __init__(self, device: str, name: str | None) -> None:
        super().__init__(name or printable(device))
        self._device = device

    def open(self, stop: threading.Event) -> InputContainer:
        if sys.platform == "darwin":
            return _open(f"{self._device}:none", {"framerate": "30"}, format="avfoundation", timeout=TIMEOUT_SECONDS)
        return _open(self._device, {}, format="v4l2", timeout=TIMEOUT_SECONDS)


def _at_path(spelt: str, options: WatchOptions) -> LiveSource:
    path = Path(os.path.expanduser(spelt))  # noqa: PTH111 - Path's raises on "~clip.mp4"
    if {*spelt} & {*"@?="} and not os.path.exists(path):  # noqa: PTH110 - Path's raises on long names
        shown = options.name or public_name(f"://{spelt}").removeprefix("://")  # it may be an address with a slip in it
        raise VideoError(f"{shown} is no file, and an address begins like rtsp://")
    name = options.name or printable(spelt)
    try:
        mode = path.stat().st_mode
        if stat.S_ISCHR(mode):
            return LocalCamera(str(path), options.name)
        if stat.S_ISFIFO(mode):
            return PipeSource(path, name)
        if stat.S_ISREG(mode) and is_growing(path):
            return GrowingRecording(path, name)
    except (OSError, ValueError) as error:
        raise VideoError(f"cannot read {name}: {system_reason(error)}") from error
    return Recording(Source(path), options.name)


def live_source(given: AnySource, options: WatchOptions) -> LiveSource:
    """It checks what can be checked without a connection."""
    if isinstance(given, LiveSource):
        return given
    if isinstance(given, int) and not isinstance(given, bool) and given >= 0:
        is_mac = sys.platform == "darwin"
        return LocalCamera(str(given), options.name) if is_mac else _at_path(f"/dev/video{given}", options)
    if isinstance(given, str) and is_address(given.strip()):
        return NetworkSource(given.strip(), options)
    if isinstance(given, str | os.PathLike):
        return _at_path(os.fsdecode(given), options)
    if isinstance(given, int | io.TextIOBase) or not hasattr(given, "read"):
        kinds = "an address, a camera's number, a path, a binary file object or None"
        raise VideoError(f"a source is {kinds}; got {type(given).__name__}")
    if getattr(given, "closed", False) or can_seek(given):
        return Recording(Source(given), options.name)
    return PipeSource(given, options.name or "the pipe")
