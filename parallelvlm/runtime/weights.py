"""Stamps that tell whether a model's weights have changed, without reading all of them."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Stamp(NamedTuple):
    layout: Hashable  # its class, type, shape, device and address, which `.to`, `assign=True` and `.data =` change
    version: int | None  # PyTorch's count of writes in place
    checksum: int | None  # of a sample, since writes through `.data` and by fused optimisers are not counted


def mark_private(model: Any) -> None:
    """Marks a model that no caller holds. Its weights then get no stamps, and cost nothing to check."""
    model._parallelvlm_private = True


def _kept_in_memory(hook: Any, name: str) -> Tensor | None:
    """What accelerate copies into an offloaded module before each call. None if that is on a disk."""
    store, prefix = getattr(hook.weights_map, "dataset", hook.weights_map), getattr(hook.weights_map, "prefix", "")
    in_memory: Mapping[str, Tensor] = getattr(store, "state_dict", store)
    return in_memory.get(prefix + name)


def _offloading_hook(module: nn.Module) -> Any:
    placing = getattr(module, "_hf_hook", None)
    return next((hook for hook in getattr(placing, "hooks", [placing]) if getattr(hook, "offload", False)), None)


def _tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor | None]]:
    """The parameters and buffers by name. An offloaded module's own are placeholders that change with every call."""
    own: dict[str, Tensor | None] = {**module._parameters, **module._buffers}
    if hook := _offloading_hook(module):
        names = [name for name, _ in module.named_parameters(recurse=hook.place_submodules)]
        own = {name: _kept_in_memory(hook, name) for name in names}
    yield from ((prefix + name, tensor) for name, tensor in own.items())
    if not (hook and hook.place_submodules):
        for name, child in module._modules.items():
            if child is not None:
                yield from _tensors(child, f"{prefix}{name}.")


def _values(tensor: Tensor) -> Tensor | None:
    """This process's part of it as a plain tensor. None if it has no values, or keeps them in a form of its own."""
    values = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).data
    is_plain = type(values) is Tensor and values.layout == torch.strided and not values.is_quantized
    return values if is_plain and values.numel() and not values.is_meta else None


def _sample(values: Tensor) -> Tensor:
    """The bytes of the first row and the first column. A write to any whole row or column crosses one of them."""
    edges = [values[0].flatten(), values[:, 0].flatten()] if values.ndim > 1 else [values.flatten()]
    return torch.cat(edges).view(torch.uint8)


def _checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The samples of each device come to the host in one copy."""
    samples: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, values in tensors.items():
        samples[values.device][name] = _sample(values)
    checksums: dict[str, int] = {}
    for named in samples.values():
        on_host = torch.cat(list(named.values())).cpu().split([len(sample) for sample in named.values()])
        checksums |= {name: zlib.crc32(sample.numpy().data) for name, sample in zip(named, on_host, strict=True)}
    return checksums


def stamps(model: nn.Module) -> dict[str, Stamp]:
    """A stamp for each parameter and buffer, by name."""
    if getattr(model, "_parallelvlm_private", False):
        return {}
    tensors = {name: tensor for name, tensor in _tensors(model) if tensor is not None}
    readable = {name: values for name, tensor in tensors.items() if (values := _values(tensor)) is not None}
    checksums, stamped = _checksums(readable), {}
    for name, tensor in tensors.items():
        address = readable[name].data_ptr() if name in readable else None
        layout = (type(tensor), tensor.dtype, tensor.shape, tensor.device, address)
        version = None if tensor.is_inference() else tensor._version
        stamped[name] = Stamp(layout, version, checksums.get(name))
    return stamped
