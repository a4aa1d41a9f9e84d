"""The reader's time and memory beside decord's, on ten minutes of 720p and on a file ten times as long.

Two short files of 1080p HEVC differ only in being HDR or not, which shows the cost of tone mapping.

python -m parallelvlm.eval.reading [VIDEO...]
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import av
import numpy as np

from parallelvlm import load_video
from parallelvlm.eval.host import peak_resident_bytes
from parallelvlm.eval.tables import table
from parallelvlm.video import hdr
from parallelvlm.video.frames import scaled

FRAMES, RATE, KEYFRAME_EVERY, LOOP_SECONDS = 32, 30, 250, 25
BT2020_PRIMARIES = 9
READERS = ("parallelvlm", "decord, all cores", "decord, 1 thread")


def write_loop(path: Path) -> None:
    """A drifting texture in H.264, with x264's usual B-frames and distance between keyframes."""
    texture = scaled(np.random.default_rng(0).integers(0, 256, (45, 160, 3), np.uint8), (720, 2560))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", "g": str(KEYFRAME_EVERY)})
        stream.width, stream.height, stream.bit_rate = 1280, 720, 2_000_000
        for index in range(RATE * LOOP_SECONDS):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(texture[:, index : index + 1280])))
            )
        container.mux(stream.encode())


def write_hevc(path: Path, is_hdr: bool) -> Path:
    """Every frame of it is read, so that converting them is not hidden by decoding others."""
    texture = scaled(np.random.default_rng(0).integers(0, 256, (45, 160, 3), np.uint8), (1080, 1920 + FRAMES))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx265", RATE, {"preset": "ultrafast", "x265-params": "log-level=none"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = 1920, 1080, "yuv420p10le"
        if is_hdr:
            stream.codec_context.color_trc, stream.codec_context.color_primaries = hdr.HLG, BT2020_PRIMARIES
        for index in range(FRAMES):
            picture = np.ascontiguousarray(texture[:, index : index + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())
    return path


def repeat(loop: Path, path: Path, minutes: int) -> Path:
    with av.open(path, "w") as out:
        stream = None
        for turn in range(60 * minutes // LOOP_SECONDS):
            with av.open(loop) as source:
                stream = stream or out.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = int(turn * LOOP_SECONDS / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        out.mux(packet)
    return path


def read(reader: str, path: Path) -> tuple[float, int]:
    """Seconds and peak bytes. decord runs as its users run it, and not through `reader="decord"`."""
    if reader != "parallelvlm":
        import decord
    began = time.perf_counter()
    if reader == "parallelvlm":
        load_video(path, FRAMES)
    else:
        video = decord.VideoReader(str(path), num_threads=int(reader.endswith("1 thread")))
        video.get_batch(np.linspace(0, len(video) - 1, FRAMES, dtype=int)).asnumpy()
    return time.perf_counter() - began, peak_resident_bytes() or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="(default: four rendered files, 1.7 GB in all)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours_only: list[Path] = []  # decord does no tone mapping
        if not (paths := arguments.videos):
            write_loop(loop := Path(folder, "loop.mp4"))
            paths = [repeat(loop, Path(folder, f"{minutes} minutes.mp4"), minutes) for minutes in (10, 100)]
            ours_only = [write_hevc(Path(folder, f"1080p {kind}.mp4"), kind == "HDR") for kind in ("SDR", "HDR")]
        runs: dict[tuple[Path, str], list[tuple[float, int]]] = {(path, name): [] for path in paths for name in READERS}
        runs |= {(path, "parallelvlm"): [] for path in ours_only}
        for _ in range(arguments.repeats):
            for (path, reader), own in runs.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    own.append(process.submit(read, reader, path).result())
    rows = (
        [path.name, reader, f"{median(run[0] for run in own):.2f}", f"{median(run[1] for run in own) / 1e6:.0f}"]
        for (path, reader), own in runs.items()
    )
    print(table(["file", "reader", f"{FRAMES} frames, s", "peak MB"], rows))


if __name__ == "__main__":
    main()
