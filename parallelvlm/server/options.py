"""What `parallelvlm serve` can be told. This module imports nothing slow."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from parallelvlm.errors import OptionError
from parallelvlm.options import MAX_FRAMES, FrameOptions, RedundancyOptions, ScoringOptions, check_text
from parallelvlm.options.declaring import Options, integer, number, option
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.server.errors import ApiError

ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?")
USUAL_PORTS = {"http": ":80", "https": ":443"}


def _as_browsers_send(origin: str) -> str:
    if origin == "*":
        return origin
    if not (parts := ORIGIN.fullmatch(origin.lower())):
        raise OptionError(f"allowed_origins takes a scheme and a host, such as http://localhost:3000; got {origin!r}")
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}{'' if port == USUAL_PORTS.get(scheme) else port}"


@dataclass(frozen=True)
class ServerOptions(Options):
    served_model_name: str
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_local_media_path: Path | None = None
    allowed_media_domains: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_body_mb: float = option(number(), "of a request's body, and of all that it has fetched", default=64)
    media_cache_mb: float = option(number(zero=True), "for media that have a uuid", default=256)
    max_frames: int = option(integer(1, MAX_FRAMES), "frames and images in a request", default=256)
    max_new_tokens: int = option(integer(1), "of an answer; also the default", default=4096)
    max_requests: int = option(integer(1), "running or waiting", default=64)  # one with n counts n times
    transfer_seconds: float = option(number(), "for a body to arrive, and for media to be fetched", default=60)
    max_sound_seconds: float = option(number(), "of a video that is to be transcribed", default=3600)
    speech: SpeechOptions = field(default_factory=SpeechOptions)  # unless a request chooses otherwise
    frames: FrameOptions = field(default_factory=FrameOptions)  # unless a request chooses others
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    redundancy: RedundancyOptions = field(default_factory=RedundancyOptions)  # for a prompt with one video
    loopback_name: str | None = "localhost"  # as --host gave it; None if other machines can connect

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text("served_model_name", self.served_model_name)
        if not all(key.isascii() and key.split() == [key] for key in self.api_keys):
            raise OptionError("api_key must be ASCII text with no spaces, and not empty")
        if "*" in self.origins and not self.api_keys:
            raise OptionError("with --allowed-origins '*', any page that you visit could use the server; add --api-key")
        if (folder := self.allowed_local_media_path) and not folder.is_dir():
            raise OptionError(f"allowed_local_media_path must be a folder; got {folder}")
        for domain in self.allowed_media_domains:
            if not domain or domain.count(":") == 1 or set(domain) & set("/*, "):
                raise OptionError(f"allowed_media_domains takes bare host names, such as example.com; got {domain!r}")
        if (self.frames.num_frames or 0) > self.max_frames:
            raise OptionError(f"num_frames is more than max_frames, which is {self.max_frames}")
        if not (self.speech.transcript is None or self.speech.is_looked_for):
            raise OptionError("a server's transcript must be auto, subtitles or none")

    @property
    def origins(self) -> list[str]:
        return list(map(_as_browsers_send, self.allowed_origins))

    def check_frames(self, frames: FrameOptions, where: str) -> None:
        """Refuses a request's frame options if they pass this server's limits. `where` is their field."""
        if (frames.num_frames or 0) > self.max_frames:
            raise ApiError(
                400, f"num_frames is more than this server's limit of {self.max_frames}", f"{where}.num_frames"
            )
        if frames.select == "question" and not self.scores_frames:
            problem = 'this server was started without --frame-model, so select can be only "even" or "changes"'
            raise ApiError(400, problem, f"{where}.select")

    @property
    def transcribes(self) -> bool:
        """Only then may an OpenAI client have it transcribe."""
        return self.speech.transcript == "auto" or bool(self.speech.speech_model)

    @property
    def scores_frames(self) -> bool:
        """Only then may a request have it load a frame model."""
        return self.frames.select == "question" or self.scoring.frame_model is not None

    @property
    def max_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
