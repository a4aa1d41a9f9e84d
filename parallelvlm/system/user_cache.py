"""Where `parallelvlm train` keeps a drafter by default, and where `auto` looks for one."""

import hashlib
import os
import re
from pathlib import Path

from platformdirs import user_cache_path


def drafters_folder() -> Path:
    return Path(os.environ.get("PARALLELVLM_CACHE") or user_cache_path("parallelvlm")).expanduser() / "drafters"


def _whole(name: str) -> str:
    path = os.path.expanduser(name)  # noqa: PTH111 - a hub id must stay as it is
    return os.path.realpath(path) if os.path.isdir(path) else name  # noqa: PTH112 - Path's raises on long names


def drafter_folder(
    model: str, adapter: str | None = None, revision: str | None = None, start_from: str | None = None
) -> Path:
    """Where a model's drafter is kept. A run that starts from an earlier drafter gets a folder beside that one's."""
    names = [_whole(model), *filter(None, (adapter and _whole(adapter), revision, start_from))]
    digest = hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:8]
    return drafters_folder() / f"{re.sub(r'[^A-Za-z0-9.-]+', '-', Path(names[0]).name)[:80]}-{digest}"


def trained_drafters() -> list[Path]:
    """The folders of the finished ones, newest first."""
    try:
        configs = sorted(drafters_folder().glob("*/config.json"), key=lambda path: -path.stat().st_mtime)
    except OSError:  # a service's account often may not read a home folder
        return []
    return [config.parent for config in configs]
