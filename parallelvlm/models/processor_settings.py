"""A processor with a caller's `mm_processor_kwargs`, and the frames that it would then sample."""

import copy
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from parallelvlm.errors import OptionError
from parallelvlm.models.families.base import Family
from parallelvlm.options.processor import MAX_ENLARGED, bounds_in, sampling_in
from parallelvlm.video.frames import Rule

USUAL_FPS = 2


def with_bounds(processor: Any, family: Family, settings: Mapping[str, Any]) -> Any:
    """A copy, if the settings change the size of its pictures."""
    if not (bounds := bounds_in(settings)):
        return processor
    if not family.size_shapes_prompt:
        raise OptionError(f"mm_processor_kwargs cannot set a size for {family.name}, whose frames all have one")
    other = copy.copy(processor)
    other.image_processor = _bounded(processor.image_processor, bounds, most=MAX_ENLARGED)
    other.video_processor = _bounded(processor.video_processor, bounds)
    return other


def _bounded(part: Any, bounds: Mapping[str, int], most: int | None = None) -> Any:
    """An image is preprocessed before its prompt is checked, so no setting raises its bound past `most`."""
    least, largest = (bounds.get(edge) or part.size[edge] for edge in ("shortest_edge", "longest_edge"))
    largest = min(largest, max(most, part.size["longest_edge"])) if most else largest
    other = copy.copy(part)
    other.size = type(part.size)(shortest_edge=min(least, largest), longest_edge=largest)
    return other


def sampling_rule(processor: Any, family: Family, settings: Mapping[str, Any]) -> Rule | None:
    """The processor's under these settings. If they say nothing of sampling, it is the model card's."""
    if not (sampling := sampling_in(settings)):
        return family.sampling_rule(processor)
    videos = copy.copy(processor.video_processor)
    for name in sampling.keys() & {"min_frames", "max_frames"}:
        if not hasattr(videos, name):
            raise OptionError(f"mm_processor_kwargs has {name}, which {family.name}'s processor does not use")
        setattr(videos, name, max(sampling[name], family.pictures_per_frame))  # it rounds down to whole frames
    wanted, fps = sampling.get("num_frames"), sampling.get("fps") or videos.fps or USUAL_FPS

    def rule(count: int, rate: Fraction) -> Sequence[int]:
        if wanted or count < family.pictures_per_frame:
            return list(np.linspace(0, count - 1, min(wanted or 1, count)).round().astype(int))
        within_reach = min(max(fps, 1.001 * float(rate) / count), float(rate))  # from one frame to all of them
        return family.rule_at(videos, within_reach)(count, rate) or [0]

    return rule
