"""Attention of up to 64 rows over a long cache, or over its kept rows through an index.

The keys are cut into chunks at fixed positions and dealt round-robin to a fixed number of programs,
whose results a second kernel merges. Neither depends on the length or on the number of rows, so a
row gets the same bits in a chain as it would alone. The query heads that share a key head are rows
of one tile, and share its loads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallelvlm.kernels.gpu.launch import dependent_launch, wait_for_inputs
from parallelvlm.kernels.gpu.memory import CONTEXT, MASKS, ROWS, SLOTS, cache_heads

PROGRAMS = 128  # for one tile of queries over all key heads: about one for each multiprocessor of a large card
MAX_SPLITS = 64
TILES = {2: (64, 32), 4: (16, 32)}  # queries and keys in a tile, by bytes in an element
LOWEST = tl.constexpr(-1e30)  # finite, so that a chunk in which a row sees nothing leaves it unchanged


def fits_head(head_size: int) -> bool:
    return head_size in (16, 32, 64, 128)


@triton.jit
def _absorb(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax, in base 2."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _attend(
    queries: tl.tensor,  # [rows, heads, SIZE]
    plan: tl.tensor,
    cache: tl.tensor,
    mixes: tl.tensor,  # [rows, heads, SPLITS, SIZE]
    logs: tl.tensor,  # [rows, heads, SPLITS]: log2 of each split's share before normalising
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRUNED: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    tile, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)  # neighbours share keys in L2
    rows, context = tl.load(plan + ROWS).to(tl.int32), tl.load(plan + CONTEXT).to(tl.int32)
    if (tile * TILE < rows * GROUP) & (split * CHUNK < context + rows):
        query = tile * TILE + tl.arange(0, TILE)
        row, dims = query // GROUP, tl.arange(0, SIZE)[None, :]
        place, real = (row * KEY_HEADS + key_head) * GROUP + query % GROUP, row < rows
        asked = tl.load(queries + place[:, None] * SIZE + dims, real[:, None], 0.0)
        keys, values = cache_heads(cache, key_head, queries.dtype.element_ty, KEY_HEADS, SIZE)
        slots = tl.load(plan + SLOTS).to(tl.pointer_type(tl.int64))

        peak, total = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, SIZE], tl.float32)
        whole = context // CHUNK  # chunks that every row sees all of
        for chunk in range(split, whole, SPLITS):
            key = chunk * CHUNK + tl.arange(0, CHUNK)
            at = (tl.load(slots + key).to(tl.int32) if PRUNED else key)[:, None] * SIZE + dims
            scores = tl.dot(asked, tl.trans(tl.load(keys + at)), input_precision="ieee")
            peak, total, mixed = _absorb(scores, tl.load(values + at), peak, total, mixed, scale)

        following = whole + (split + SPLITS - whole % SPLITS) % SPLITS
        for chunk in tl.range(following, tl.cdiv(context + rows, CHUNK), SPLITS, num_stages=1):
            key = chunk * CHUNK + tl.arange(0, CHUNK)
            there = key < context + rows
            at = (tl.load(slots + key, there, 0).to(tl.int32) if PRUNED else key)[:, None] * SIZE + dims
            scores = tl.dot(asked, tl.trans(tl.load(keys + at, there[:, None], 0.0)), input_precision="ieee")
            own = tl.minimum(tl.maximum(key - context, 0), 63)
            bits = tl.load(plan + MASKS + row, real, 0)[:, None] >> own[None, :]
            seen = (key < context)[None, :] | (there[None, :] & (bits & 1 == 1))
            scores = tl.where(seen, scores, float("-inf"))
            peak, total, mixed = _absorb(scores, tl.load(values + at, there[:, None], 0.0), peak, total, mixed, scale)

        total = tl.where(total > 0, total, 1.0)  # a row that saw nothing here keeps its LOWEST peak
        tl.store(logs + place * SPLITS + split, peak + tl.log2(total), real)
        tl.store(mixes + (place * SPLITS + split)[:, None] * SIZE + dims, mixed / total[:, None], real[:, None])


@triton.jit
def _merge(
    mixes: tl.tensor,
    logs: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    place, split, dims = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, SIZE)
    rows = tl.load(plan + ROWS)
    ran = (split * CHUNK < tl.load(plan + CONTEXT) + rows) & (place < rows * HEADS)  # a padding row comes out zero
    log = tl.load(logs + place * SPLITS + split, ran, LOWEST)
    weights = tl.exp2(log - tl.max(log))
    mixed = tl.load(mixes + (place * SPLITS + split)[:, None] * SIZE + dims[None, :], ran[:, None], 0.0)
    tl.store(out + place * SIZE + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights))


def attention(queries: Tensor, plan: Tensor, cache: Tensor, key_heads: int, scale: float, pruned: bool) -> Tensor:
    """[rows, heads, size] in and out. `plan` and `cache` are as in plan.py; `pruned` says that the plan has slots."""
    rows, heads, size = queries.shape
    group, (tile, chunk) = heads // key_heads, TILES[queries.element_size()]
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, key_heads)))
    mixes = queries.new_empty(rows, heads, splits, size, dtype=torch.float32)
    logs, out = mixes.new_empty(rows, heads, splits), queries.new_empty(rows, heads, size)
    _attend[triton.cdiv(rows * group, tile), key_heads, splits](
        *(queries.contiguous(), plan, cache, mixes, logs, scale * math.log2(math.e)),
        *(key_heads, group, size, pruned, splits, tile, chunk),
        num_warps=4,
        num_stages=5 if queries.element_size() == 2 else 2,
        **dependent_launch(queries.device),
    )
    _merge[(rows * heads,)](mixes, logs, plan, out, heads, size, splits, chunk, **dependent_launch(queries.device))
    return out
