"""What the operating system says of this process. This module imports nothing slow."""

from contextlib import suppress
from pathlib import Path


def proc_value(file: str, key: str) -> str | None:
    with suppress(OSError):
        lines = Path("/proc", file).read_text().splitlines()
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), None)
    return None


def peak_resident_bytes() -> int | None:
    if kilobytes := proc_value("self/status", "VmHWM"):  # getrusage would report the parent's peak here
        return int(kilobytes.split()[0]) * 1024
    with suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
    return None
