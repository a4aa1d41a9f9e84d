"""The shapes that `bench --synthetic` fills with random weights. This module imports nothing slow."""

from typing import NamedTuple


class TextShape(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    vocabulary: int


class Pair(NamedTuple):
    model_type: str
    target: TextShape
    small: TextShape  # its known small drafter
    visual_tokens: tuple[int, ...] = (2_000, 25_000)


SHAPES = {
    "qwen2.5-vl-7b": Pair(
        "qwen2_5_vl", TextShape(28, 3584, 18944, 28, 4, 152064), TextShape(36, 2048, 11008, 16, 2, 151936)
    ),
    "llava-onevision-7b": Pair(
        "llava_onevision", TextShape(28, 3584, 18944, 28, 4, 152128), TextShape(24, 896, 4864, 14, 2, 152000)
    ),
    "tiny": Pair("qwen2_5_vl", TextShape(4, 192, 256, 3, 1, 1024), TextShape(2, 64, 128, 1, 1, 1024), (80, 1_000)),
}
