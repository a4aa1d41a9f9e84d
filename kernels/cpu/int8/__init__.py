"""8-bit products and 16-bit attention, for `precision="fast"`. docs/precision.md describes them."""

from parallelvlm.kernels.cpu.int8.backend import EncoderLayer, Int8Backend, Int8Matrix, Norm

__all__ = ["EncoderLayer", "Int8Backend", "Int8Matrix", "Norm"]
