"""Float32 kernels over packed weights, for AVX2, AVX-512 and NEON. docs/kernels.md describes them."""

from parallelvlm.kernels.cpu.backend import CpuBackend
from parallelvlm.kernels.cpu.layer import FusedLayer, PassPlan, Routing
from parallelvlm.kernels.cpu.matrix import PackedMatrix

__all__ = ["CpuBackend", "FusedLayer", "PackedMatrix", "PassPlan", "Routing"]
