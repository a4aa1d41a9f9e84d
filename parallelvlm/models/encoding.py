"""From a prompt's layout to its embeddings: frames are read, looked up in the frame cache, and encoded."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch
from torch import Tensor

from parallelvlm.models.families import Inputs
from parallelvlm.models.layout import PromptLayout
from parallelvlm.runtime import ops
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.prompt import TEXT, Prompt
from parallelvlm.stats import Monitor
from parallelvlm.vision.frame_cache import EncodedFrame, FrameCache
from parallelvlm.vision.tower import Tower

# A CPU is fastest when one frame's activations stay in its cache; a GPU needs several to be kept busy.
FRAMES_AT_ONCE = {"cpu": 1, "other": 8}
Missing = tuple[list[int], Inputs]  # the frames of a batch that have to be encoded, and their pixels


def encode_frames(
    tower: Tower,
    layout: PromptLayout,
    embeddings: Tensor,
    shown: list[int],
    shared: LruCache | None,
    monitor: Monitor,
    lane: str,
    on_frames: Callable[[int, int], None],
) -> Prompt:
    """Writes the visual tokens of the frames that are `shown` into `embeddings`, which has the text's."""
    step = FRAMES_AT_ONCE["cpu" if embeddings.is_cpu else "other"]
    batches = [shown[first : first + step] for first in range(0, len(shown), step)]
    cache, among_visual = FrameCache(layout.frame_key, shared, len(shown)), (layout.frames != TEXT).cumsum(0) - 1
    deepstack: list[Tensor] = []

    on_frames(0, layout.pictures)
    with closing(_read_ahead(layout, batches, cache, monitor)) as reads:
        for batch in batches:
            with monitor.span(lane, "read"):
                missing, pixels = next(reads)
            with monitor.span(lane, "vision"):
                for frame, encoded in zip(missing, _run_tower(tower, layout, missing, pixels), strict=True):
                    cache.put(frame, encoded)
                    monitor.encoded_frames += len(layout.pictures_of(frame)) * (lane == "target")
                for frame in batch:
                    rows, features = cache.get(frame)
                    embeddings[layout.filled_rows([frame])] = rows
                    deepstack = deepstack or [part.new_empty(layout.visual_tokens, part.shape[1]) for part in features]
                    for whole, part in zip(deepstack, features, strict=True):
                        whole[among_visual[layout.frames == frame]] = part
                ops.synchronize(embeddings.device)
            on_frames(layout.pictures_of(batch[-1]).stop, layout.pictures)
    return Prompt(layout.ids, embeddings, layout.positions, layout.frames, deepstack)


def _run_tower(tower: Tower, layout: PromptLayout, frames: list[int], pixels: Inputs) -> list[EncodedFrame]:
    if not frames:
        return []
    rows, deepstack = tower(layout.ids[layout.filled_rows(frames)], pixels)
    if not layout.grid:
        return [EncodedFrame(rows, deepstack)]
    each = layout.grid[1] * layout.grid[2]
    closing_rows, spans = rows[each * len(frames) :], (slice(each * at, each * (at + 1)) for at in range(len(frames)))
    # Copies, so that a frame in the cache does not keep its whole batch alive.
    return [
        EncodedFrame(torch.cat([rows[own], closing_rows]), [part[own].clone() for part in deepstack]) for own in spans
    ]


def _read_ahead(
    layout: PromptLayout, batches: list[list[int]], cache: FrameCache, monitor: Monitor
) -> Generator[Missing, None, None]:
    """Reads and preprocesses each batch of frames while the one before it is encoded."""

    def read(batch: list[int]) -> Missing:
        with monitor.span("reader", "read"):
            missing = cache.missing(batch)
            return missing, layout.pixels(missing) if missing else {}

    with ThreadPoolExecutor(1, "parallelvlm-reader") as reader:
        upcoming = reader.submit(read, batches[0])
        for batch in batches[1:]:
            ready, upcoming = upcoming.result(), reader.submit(read, batch)
            yield ready
        yield upcoming.result()
