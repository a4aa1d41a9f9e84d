"""Moves a model's linear layers onto the CPU kernels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix
from parallelvlm.kernels.cpu.int8 import Int8Backend, Int8Matrix, RoundedMatrix
from parallelvlm.kernels.cpu.matrix import Weight
from parallelvlm.runtime import pages
from parallelvlm.runtime.hooks import has_forward_hooks
from parallelvlm.runtime.quantized import SENSITIVE_BITS, QuantizedLinear, expert_weights, weight_of


def is_plain(module: nn.Module) -> bool:
    """Nothing has hooked into this module or replaced its `forward`, so its weights say all that it does."""
    return not (has_forward_hooks(module) or "forward" in vars(module))


def is_plain_weight(weight: Tensor, device_type: str = "cpu") -> bool:
    return type(weight.data) is Tensor and weight.device.type == device_type


def is_plain_linear(module: Any, device_type: str = "cpu") -> bool:
    """False for layers that are sharded, offloaded, adapted or another library's, which have to run as themselves."""
    if type(module) is QuantizedLinear:
        return is_plain_weight(module.levels, device_type) and is_plain(module)
    return type(module) is nn.Linear and is_plain_weight(module.weight, device_type) and is_plain(module)


class Packer:
    """Packs the layers of one model. If it `frees_weights`, each is freed as soon as it is packed.

    With `bits`, the language model's projections are rounded to that many, a matrix at a time.
    """

    def __init__(
        self,
        backend: CpuBackend,
        model: nn.Module,
        frees_weights: bool,
        int8: Int8Backend | None = None,
        bits: int | None = None,
    ) -> None:
        self.backend, self.int8, self.bits, self._frees_weights = backend, int8, bits, frees_weights
        parameters = model.named_parameters(remove_duplicate=False)
        uses = Counter(parameter.data_ptr() for _, parameter in parameters)
        self._disposable = {address for address, count in uses.items() if frees_weights and count == 1}

    def pack(self, *linears: Any, gated: bool = False, bits: int | None = None) -> PackedMatrix:
        weights = [weight.flatten(1) if isinstance(weight, Tensor) else weight for weight in map(weight_of, linears)]
        packed = self._matrix(weights, [getattr(each, "bias", None) for each in linears], gated, bits)
        self._free(*linears)
        return packed

    def pack_projection(self, *linears: Any, gated: bool = False, is_sensitive: bool = False) -> PackedMatrix:
        """Packs a projection of the language model. One that `is_sensitive` keeps at least 8 bits."""
        return self.pack(*linears, gated=gated, bits=self.bits and (SENSITIVE_BITS if is_sensitive else self.bits))

    def pack_experts(self, routed: Any) -> list[PackedMatrix]:
        """For each expert, its gate with its up projection, and then its down projection."""
        gates, ups, downs = expert_weights(routed)
        packed = []
        for expert in range(len(downs)):
            packed.append(self._matrix([gates[expert], ups[expert]], [None, None], True, self.bits))
            packed.append(self._matrix([downs[expert]], [None], False, self.bits))
        self._free(routed)
        return packed

    def pack_head(self, head: nn.Linear, embedding: nn.Embedding) -> PackedMatrix:
        """If they share their weights, as small models' do, the embedding reads its rows from the packed ones.

        A head in groups cannot be read back. Its weights stay in their file, and only the rows in use take memory.
        """
        if self.bits or isinstance(head, QuantizedLinear):
            packed = self._matrix([weight_of(head)], [head.bias], False, self.bits and SENSITIVE_BITS)
            for weight in head.parameters():
                pages.advise(weight, pages.PAGE_OUT)
            return packed
        tied = self._frees_weights and head.weight is embedding.weight
        if tied:
            self._disposable.add(head.weight.data_ptr())
        packed = self.pack(head)
        if tied:
            vars(embedding)["forward"] = lambda ids: packed.rows(ids.flatten()).unflatten(0, ids.shape)
        return packed

    def _matrix(
        self, weights: Sequence[Weight], biases: Sequence[Tensor | None], gated: bool, bits: int | None
    ) -> PackedMatrix:
        if not bits or all(getattr(weight, "bits", 16) <= bits for weight in weights):
            return PackedMatrix(self.backend, weights, biases, gated)
        scratch = CpuBackend(self.backend.instruction_set)  # whose memory is freed with it
        return PackedMatrix(scratch, weights, biases, gated).rounded(self.backend, bits)

    def quantize(self, *linears: nn.Linear, gated: bool = False) -> Int8Matrix:
        assert self.int8
        weights = [weight if isinstance(weight, Tensor) else weight.dequantized() for weight in map(weight_of, linears)]
        rounded = Int8Matrix(self.int8, weights, [each.bias for each in linears], gated)
        self._free(*linears)
        return rounded

    def _free(self, *modules: nn.Module) -> None:
        for weight in (weight for each in modules for name, weight in each.named_parameters() if name != "bias"):
            if weight.data_ptr() in self._disposable:
                pages.advise(weight, pages.FREE)
                weight.data = weight.new_empty(0)


class PackedLinear(nn.Module):
    """Stands in for an `nn.Linear`, and for the tanh GELU after it once `gelu_tanh` is set."""

    def __init__(self, matrix: PackedMatrix | RoundedMatrix) -> None:
        super().__init__()
        self.matrix, self.gelu_tanh = matrix, False
        self.in_features, self.out_features = matrix.inputs, matrix.outputs

    def forward(self, x: Tensor) -> Tensor:
        if self.gelu_tanh and isinstance(self.matrix, PackedMatrix):
            return self.matrix(x, gelu_tanh=True)
        return self.matrix(x.float())


class PackedPatches(PackedLinear):
    """Stands in for the `nn.Conv3d` with which Qwen embeds patches. Each of its inputs is just one patch."""

    @staticmethod
    def fits(module: object) -> bool:
        return type(module) is nn.Conv3d and is_plain_weight(module.weight) and is_plain(module)

    def __init__(self, convolution: nn.Conv3d, packer: Packer) -> None:
        super().__init__(packer.pack(convolution))
        self.weight = torch.empty(0, dtype=torch.float32)  # its caller converts the pixels to this one's type

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1))
