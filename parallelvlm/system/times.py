"""Times in a video, as people read them."""


def clock(seconds: float) -> str:
    """A time as `--start` takes it."""
    minutes, rest = divmod(round(seconds, 2), 60)
    hours, minutes = divmod(int(minutes), 60)
    return (f"{hours}:{minutes:02}" if hours else f"{minutes}") + f":{rest:05.2f}".removesuffix(".00")
