"""What `parallelvlm train` can be told. This module imports nothing slow."""

from dataclasses import dataclass, field, fields
from typing import Any

from parallelvlm.options import check_integer, check_number


def _option(default: float, least: int, summary: str) -> Any:
    return field(default=default, metadata={"least": least, "help": summary})


class _Checked:
    def __post_init__(self: Any) -> None:
        for option in fields(self):
            if isinstance(option.default, float):
                check_number(option.name, getattr(self, option.name))
            else:
                check_integer(option.name, getattr(self, option.name), option.metadata["least"])


@dataclass(frozen=True)
class DataRecipe(_Checked):
    takes: int = _option(2, 1, "scenes from each video: all of it, then random stretches")
    answers: int = _option(80, 2, "answers for each scene")
    num_frames: int = _option(4, 1, "frames in a scene")
    max_new_tokens: int = _option(128, 2, "tokens in an answer")
    taps: int = _option(3, 1, "target layers whose states the drafter reads")


@dataclass(frozen=True)
class NetworkRecipe(_Checked):
    layers: int = _option(1, 1, "drafter layers")
    heads: int = _option(8, 1, "attention heads, of 64 dimensions each")
    mlp_width: int = _option(1024, 1, "inner width of each MLP")
    block_size: int = _option(5, 2, "the anchor and the slots drafted after it")
    vocabulary: int = _option(4096, 2, "how many of the target's commonest tokens can be drafted")
    conv_taps: int = _option(2, 0, "DFlash 2's convolution; 0 leaves it out")
    selector_rank: int = _option(64, 0, "DFlash 2's path selector; 0 leaves it out")
    visual_rows: int = _option(64, 0, "kept visual rows in the context, at most")
    epochs: float = _option(3.0, 0, "passes over the answers")
    batch_size: int = _option(2, 1, "answers in a step, on each process")
    learning_rate: float = _option(1e-3, 0, "AdamW's peak")
    relay_steps: int = _option(0, 0, "steps of fine-tuning with DFlow's relay, on live target passes")
    seed: int = _option(0, 0, "for the first weights and the order of answers")


@dataclass(frozen=True)
class ShapeRecipe:
    """The options of the same names, which check them, with a shape head's defaults. A batch is of clips."""

    num_frames: int = 4
    taps: int = 3
    layers: int = 2
    heads: int = 4  # and so its width
    mlp_width: int = 512
    epochs: float = 20.0
    batch_size: int = 4
    learning_rate: float = 1e-3
    seed: int = 0
