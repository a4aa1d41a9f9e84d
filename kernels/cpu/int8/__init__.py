"""Integer kernels: 8-bit products and 16-bit attention for `precision="fast"`, and 4-bit products for drafting."""

from parallelvlm.kernels.cpu.int8.backend import EncoderLayer, Int8Backend, Int8Matrix, Norm, RoundedMatrix

__all__ = ["EncoderLayer", "Int8Backend", "Int8Matrix", "Norm", "RoundedMatrix"]
