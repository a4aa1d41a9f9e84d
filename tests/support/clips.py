"""Video files whose right decoding can be checked, in the forms that people have them."""

from fractions import Fraction

import av
import numpy as np

RED, GREEN = (200, 40, 40), (40, 180, 60)
HEIGHT, WIDTH = 48, 64
CODEC_OPTIONS = {
    "libx265": {"x265-params": "log-level=none:pools=none:keyint=12", "preset": "ultrafast"},
    "libvpx": {"g": "12", "deadline": "realtime"},
    "libvpx-vp9": {"g": "12", "deadline": "realtime", "cpu-used": "8"},
    "mpeg4": {"g": "12", "bf": "2", "qmax": "2"},
    "libx264": {"g": "12", "bf": "2", "crf": "12"},
}


def picture(number):
    """Red top left, green top right, and below them `number` in eight bits."""
    out = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    out[:16, :16], out[:16, -16:] = RED, GREEN
    out[32:] = 255 * np.unpackbits(np.uint8(number % 256)).repeat(8)[:, None]
    return out


def numbers(video):
    height, width = video.frames.shape[1:3]
    bits = video.frames[:, height * 5 // 6, (2 * np.arange(8) + 1) * width // 16, 1] > 128
    return np.packbits(bits, axis=1)[:, 0].tolist()


def colour_error(video):
    height, width = video.frames.shape[1:3]
    seen = video.frames[:, height // 6, [width // 8, width // 2, width * 7 // 8]].astype(int)
    return np.abs(seen - [RED, (128, 128, 128), GREEN]).max()


def write(path, ticks=range(60), codec="libx264", *, layout="yuv420p", store=None, prepare=None, first=0, **muxing):
    """A tick is a tenth of a second. `store` makes a frame of each picture, and `prepare` sets up the stream."""
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=10, options=dict(CODEC_OPTIONS.get(codec, {})))
        for number, tick in enumerate(ticks, first):
            frame = (store or av.VideoFrame.from_ndarray)(picture(number))
            if number == first:
                stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, layout
                if prepare:
                    prepare(stream)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def tagged(**tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return prepare


def hdr_frame(rgb, transfer):
    """The picture as an HDR camera would store it, with white at 203 nits, by BT.2100's encoding formulas."""
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (rgb / 255) ** 2.4 @ to_2020.T
    if transfer == "pq":
        power = (nits / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = (nits / 1000) ** (1 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    planes = [
        64 + 876 * luma,
        512 + 896 * (signal[..., 2] - luma) / 1.8814,
        512 + 896 * (signal[..., 0] - luma) / 1.4746,
    ]
    frame = av.VideoFrame(WIDTH, HEIGHT, "yuv420p10le")
    for plane, values, step in zip(frame.planes, planes, (1, 2, 2), strict=True):
        rows = np.zeros((plane.height, plane.line_size // 2), np.uint16)
        rows[:, : plane.width] = values[::step, ::step].round()
        plane.update(rows)
    return frame


def remux(path, *sources, shift=0, seconds_of_sound=0, cover=None, **muxing):
    """The sources' packets end to end, `shift` seconds later. `cover` is "flagged" or "track"."""
    with av.open(str(path), "w", options=muxing) as out:
        if cover:
            art = out.add_stream("mjpeg", rate=10)
            art.width, art.height, art.pix_fmt = 96, 96, "yuvj420p"
            if cover == "flagged":
                art.disposition = av.stream.Disposition.attached_pic
        inputs = [av.open(str(source)) for source in sources]
        video = out.add_stream_from_template(inputs[0].streams.video[0]) if inputs else None
        sound = out.add_stream("aac", rate=8000, layout="mono") if seconds_of_sound else None
        if cover:
            out.mux([*art.encode(av.VideoFrame.from_ndarray(np.zeros((96, 96, 3), np.uint8))), *art.encode()])
        for source in inputs:
            with source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    ticks = round(shift / packet.time_base)
                    packet.pts, packet.stream = packet.pts + ticks, video
                    packet.dts = None if packet.dts is None else packet.dts + ticks
                    out.mux(packet)
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds_of_sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            out.mux([*sound.encode(silence), *sound.encode()])
    return path
