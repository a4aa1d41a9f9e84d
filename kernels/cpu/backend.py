"""Tensors in, tensors out. The C side trusts its arguments, so they are checked here."""

import contextlib
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from parallelvlm.kernels.cpu import library
from parallelvlm.kernels.cpu.threads import team_size

HUGE_PAGE = 2 << 20
ARENA_BYTES = 64 * HUGE_PAGE


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"a CPU kernel needs a contiguous {dtype} tensor, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def floats(tensor: Tensor) -> Tensor:
    """A copy for the kernels to keep."""
    return tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def multiply(kernel: Callable[..., object], matrix: library.Matrix, x: Tensor, *options: int) -> Tensor:
    """[..., inputs] to [..., outputs], on the kernel that reads this matrix's format."""
    if x.shape[-1] != matrix.inputs:
        raise ValueError(f"expected rows of {matrix.inputs} inputs, not {tuple(x.shape)}")
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    if rows := x.numel() // matrix.inputs:
        kernel(matrix, address(x), address(out), rows, *options, team_size())
    return out


class CpuBackend:
    """One build of the kernels, and the memory of the weights packed for it. Raises OSError if none loads."""

    def __init__(self, instruction_set: str | None = None) -> None:
        runnable = library.instruction_sets()
        if not runnable or (instruction_set and instruction_set not in runnable):
            raise OSError(f"this CPU does not have {instruction_set or 'AVX2, AVX-512 or NEON'}")
        self.instruction_set = instruction_set or runnable[0]
        self.library = library.load(self.instruction_set)
        self.lanes: int = self.library.pvlm_lanes()
        self._arena = torch.empty(0, dtype=torch.uint8)

    @staticmethod
    def fits_head(head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 256

    def allocate(self, size: int) -> Tensor:
        """Bytes from a run of huge pages: a step reads every weight, and would miss the TLB every 4 KB."""
        size += -size % 128
        if size > len(self._arena):
            pages = mmap.mmap(-1, max(size, ARENA_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # Linux only, and only if it is built in
                pages.madvise(mmap.MADV_HUGEPAGE)
            arena = torch.frombuffer(pages, dtype=torch.uint8)
            self._arena = arena[-arena.data_ptr() % HUGE_PAGE :]
        block, self._arena = self._arena[:size], self._arena[size:]
        return block

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Unmasked attention. [heads, rows, size] in, with any head and row strides; [rows, heads, size] out."""
        (heads, rows, size), (key_heads, context, key_size) = queries.shape, keys.shape
        if not (self.fits_head(size) and size == key_size and values.shape == keys.shape and heads % key_heads == 0):
            raise ValueError(f"cannot attend from {tuple(queries.shape)} to {tuple(keys.shape)}")
        out = torch.empty(rows, heads, size, dtype=torch.float32)
        keys, values = keys.contiguous(), values.contiguous()  # rows far apart would evict one another from L1
        tensors = (queries, keys, values, out.transpose(0, 1))
        strided = (library.Heads(address(tensor[0, 0]), *tensor.stride()[:2]) for tensor in tensors)
        job = library.Attention(*strided, rows, heads, key_heads, size, context, 0, None, None, scale)
        self.library.pvlm_attention(job, team_size())
        return out
