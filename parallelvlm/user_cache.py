"""Where `parallelvlm train` keeps a drafter by default, and where `auto` looks for one."""

import hashlib
import os
import re
from pathlib import Path

from platformdirs import user_cache_path


def drafters_folder() -> Path:
    return Path(os.environ.get("PARALLELVLM_CACHE") or user_cache_path("parallelvlm")).expanduser() / "drafters"


def drafter_folder(model: str) -> Path:
    """For a hub id or a model's folder."""
    path = os.path.expanduser(model)  # noqa: PTH111 - a hub id must stay as it is
    whole = os.path.realpath(path) if os.path.isdir(path) else model  # noqa: PTH112 - Path's raises on long names
    digest = hashlib.sha256(os.fsencode(whole)).hexdigest()[:8]
    return drafters_folder() / f"{re.sub(r'[^A-Za-z0-9.-]+', '-', Path(whole).name)[:80]}-{digest}"


def trained_drafters() -> list[Path]:
    """The folders of the finished ones, newest first."""
    try:
        configs = sorted(drafters_folder().glob("*/config.json"), key=lambda path: -path.stat().st_mtime)
    except OSError:  # a service's account often may not read a home folder
        return []
    return [config.parent for config in configs]
