"""Tone-maps HLG and PQ (ITU-R BT.2100) to the ordinary pictures that the models were trained on."""

import numpy as np
from numpy.typing import NDArray

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
WHITE_NITS = 203  # diffuse white in HDR, which is 100% in an ordinary picture
HLG_PEAK_NITS = 1000
KNEE = 0.8  # of white: darker colours are kept as they are, and brighter ones share what is left
DISPLAY_GAMMA = 2.4
FROM_2020_TO_709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)

Floats = NDArray[np.floating]


def _pq_nits(signal: Floats) -> Floats:
    root = signal ** (32 / 2523)
    return 10000 * (np.maximum(root - 3424 / 4096, 0) / (2413 / 128 - 2392 / 128 * root)) ** (16384 / 2610)


def _hlg_nits(signal: Floats) -> Floats:
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    return np.asarray(HLG_PEAK_NITS * scene**1.2, np.float32)  # channel by channel, as FFmpeg's zscale has it


def tone_map(picture: NDArray[np.uint16], transfer: int, wide_gamut: bool) -> NDArray[np.uint8]:
    """[height, width, 3] in and out."""
    signal = picture.astype(np.float32) / 65535
    light = (_pq_nits(signal) if transfer == PQ else _hlg_nits(signal)) / WHITE_NITS
    if wide_gamut:
        light = np.maximum(light @ FROM_2020_TO_709.T, 0)
    # The three channels are scaled by one factor, so that a highlight keeps its hue.
    brightest = np.maximum(light.max(-1, keepdims=True), KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    light = light * (KNEE + (1 - KNEE) * excess / (1 + excess)) / brightest
    return np.asarray(255 * light ** (1 / DISPLAY_GAMMA) + 0.5, np.uint8)
