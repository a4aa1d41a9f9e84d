"""What `parallelvlm serve` can be told. This module imports nothing slow."""

from dataclasses import dataclass, field
from pathlib import Path

from parallelvlm.errors import OptionError
from parallelvlm.options import MAX_FRAMES, FrameOptions, RedundancyOptions, check_integer, check_number, check_text


@dataclass(frozen=True)
class ServerOptions:
    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    allowed_local_media_path: Path | None = None
    allowed_media_domains: tuple[str, ...] = ()
    max_body_mb: float = 64  # also for all that one request fetches
    max_frames: int = 256  # images count too
    max_new_tokens: int = 4096
    max_requests: int = 64  # running or waiting; one with n counts n times
    transfer_seconds: float = 60  # for a body to arrive, and again for its media to be fetched
    frames: FrameOptions = field(default_factory=FrameOptions)  # unless a request chooses others
    redundancy: RedundancyOptions = field(default_factory=RedundancyOptions)  # for a prompt with one video
    loopback_name: str | None = "localhost"  # as --host gave it; None if other machines can connect

    def __post_init__(self) -> None:
        check_text("served_model_name", self.served_model_name)
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.split() == [self.api_key]):
            raise OptionError("api_key must be ASCII text with no spaces, and not empty")
        if (folder := self.allowed_local_media_path) and not folder.is_dir():
            raise OptionError(f"allowed_local_media_path must be a folder; got {folder}")
        for domain in self.allowed_media_domains:
            if not domain or domain.count(":") == 1 or set(domain) & set("/*, "):
                raise OptionError(f"allowed_media_domains takes bare host names, such as example.com; got {domain!r}")
        for name in ("max_body_mb", "transfer_seconds"):
            check_number(name, getattr(self, name))
        for name in ("max_new_tokens", "max_requests"):
            check_integer(name, getattr(self, name), 1)
        check_integer("max_frames", self.max_frames, 1, MAX_FRAMES)
        if (self.frames.num_frames or 0) > self.max_frames:
            raise OptionError(f"num_frames is more than max_frames, which is {self.max_frames}")

    @property
    def max_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
