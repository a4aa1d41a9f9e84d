"""Float32 kernels over packed weights, for AVX2, AVX-512 and NEON. docs/cpu.md describes them."""

from parallelvlm.kernels.cpu.backend import CpuBackend, FusedLayer, PackedMatrix, PassPlan

__all__ = ["CpuBackend", "FusedLayer", "PackedMatrix", "PassPlan"]
