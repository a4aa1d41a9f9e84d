"""Sampling noise that depends only on the seed, the position and the token, so that a drafter can foresee it."""

from typing import Any

from torch import Tensor


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _mix(state: Any, key: Any) -> Any:
    """A step of SplitMix64 on int64s, in a tensor or in Python. The masks make its shifts unsigned."""
    state = state + (key + 1) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> shift & 2 ** (64 - shift) - 1)) * _signed(factor)
    return state


def noise_key(seed: int, position: int) -> int:
    return _signed(_mix(_mix(0, seed), position))


def gumbel(key: int | Tensor, tokens: Tensor) -> Tensor:
    """Noise for these token ids, on their device. Each value is a hash of its key and id, whatever else is asked."""
    uniform: Tensor = ((_mix(key, tokens) >> 12 & 2**52 - 1).double() + 0.5) / 2**52
    return -(-uniform.log()).log().float()
