"""A run goes on with the frames that it began with."""

from parallelvlm.models.frame_choice import even_frames
from parallelvlm.options import FrameOptions
from parallelvlm.resuming.record import Record


def frames_of_run(asked: FrameOptions, begun: Record, follows_rule: bool, device_type: str) -> FrameOptions:
    """The options to use and to record. They have a count unless the model's own rule is to choose the frames.

    A record that lacks `max_visual_tokens` is of a release in which every model took evenly spaced frames.
    """
    predates_rules = bool(begun) and "max_visual_tokens" not in begun
    return asked if follows_rule and not predates_rules else asked.with_default_count(even_frames(device_type))
