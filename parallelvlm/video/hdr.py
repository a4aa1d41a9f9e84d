"""Tone-maps HLG and PQ (ITU-R BT.2100) to the ordinary pictures that the models were trained on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from parallelvlm.system.cores import usable_cores

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
BT709_PRIMARIES = 1
WHITE_NITS = 203  # diffuse white in HDR, which is 100% in an ordinary picture
HLG_PEAK_NITS = 1000
KNEE = 0.8  # of white: darker colours are kept as they are, and brighter ones share what is left
DISPLAY_GAMMA = 2.4
FROM_2020_TO_709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
GAMMA_STEPS = 4096  # of the square root of the light, which spaces them almost as the output's levels are
GAMMA = (255 * np.linspace(0, 1, GAMMA_STEPS + 1) ** (2 / DISPLAY_GAMMA) + 0.5).astype(np.uint8)
STRIP_PIXELS = 1 << 15  # so that a strip stays in the core's cache through all the steps
MAX_THREADS = 4  # more would queue for the interpreter's lock

Floats = NDArray[np.floating]
Levels = NDArray[np.unsignedinteger]


def _pq_nits(signal: Floats) -> Floats:
    root = signal ** (32 / 2523)
    return 10000 * (np.maximum(root - 3424 / 4096, 0) / (2413 / 128 - 2392 / 128 * root)) ** (16384 / 2610)


def _hlg_nits(signal: Floats) -> Floats:
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    return np.asarray(HLG_PEAK_NITS * scene**1.2, np.float32)  # channel by channel, as FFmpeg's zscale has it


@cache
def _light(transfer: int, bits: int) -> Floats:
    """The light for each level of the signal, where white is 1."""
    signal = np.linspace(0, 1, 1 << bits)
    return ((_pq_nits(signal) if transfer == PQ else _hlg_nits(signal)) / WHITE_NITS).astype(np.float32)


def tone_map(planes: Sequence[Levels], bits: int, transfer: int, wide_gamut: bool) -> NDArray[np.uint8]:
    """Red, green and blue, [height, width] each, to [height, width, 3]."""
    (height, width), table = planes[0].shape, _light(transfer, bits)
    out, rows = np.empty((height, width, 3), np.uint8), max(1, STRIP_PIXELS // width)

    def strip(top: int) -> None:
        light = table.take(np.stack([plane[top : top + rows] for plane in planes], dtype=np.intp), mode="wrap")
        if wide_gamut:
            light = np.maximum(FROM_2020_TO_709 @ light.reshape(3, -1), 0).reshape(light.shape)
        # The three channels are scaled by one factor, so that a highlight keeps its hue.
        brightest = light.max(0, initial=KNEE)
        light *= (1 - (1 - KNEE) ** 2 / (brightest + (1 - 2 * KNEE))) / brightest * GAMMA_STEPS**2
        shown = GAMMA.take(np.sqrt(light, out=light).astype(np.intp), mode="wrap")
        for channel in range(3):
            out[top : top + rows, :, channel] = shown[channel]

    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as threads:
        list(threads.map(strip, range(0, height, rows)))
    return out
