"""Advice to Linux about a tensor's memory. Elsewhere it does nothing."""

import ctypes
import mmap
import sys

from torch import Tensor

FREE = 4  # MADV_DONTNEED. A loaded weight is a window on its file, whose pages stay while any window is open
HUGE_PAGES = 14  # MADV_HUGEPAGE, for memory that is yet to be written
PAGE_OUT = 21  # MADV_PAGEOUT, which unlike FREE keeps the values


def advise(tensor: Tensor, advice: int) -> None:
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size > 0 and tensor.is_cpu and tensor.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
