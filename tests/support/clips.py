"""Small videos whose frames show their own number, and long ones made by looping."""

from fractions import Fraction
from itertools import count

import av
import numpy as np

OPEN_GOP = {"x264-params": "open-gop=1:keyint=10:scenecut=0:bframes=3:b-adapt=0"}
_BITS = 8
_MILLISECOND = Fraction(1, 1000)


def numbered_picture(number, size=(128, 64)):
    """Stripes that spell the number in binary, over a lower half that is red."""
    width, height = size
    bits = (number >> (np.arange(width) * _BITS // width)) & 1
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2] = 255 * bits[:, None]
    pixels[height // 2 :, :, 0] = 200
    return pixels


def number_of(pixels):
    height, width, _ = pixels.shape
    centres = (2 * np.arange(_BITS) + 1) * width // (2 * _BITS)
    return sum(1 << bit for bit, x in enumerate(centres) if pixels[height // 4, x, 1] > 128)


def colour_picture(number):
    """Red, green and blue for 15 frames each, and a little brighter in every frame."""
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[..., number // 15 % 3] = 160 + 6 * (number % 15)
    return pixels


def write_clip(
    path,
    times_ms=range(0, 4500, 100),
    *,
    picture=numbered_picture,
    codec="libx264",
    options=OPEN_GOP,
    pix_fmt="yuv420p",
    display=None,
    audio=False,
    muxer=None,
):
    """`display` is (degrees anticlockwise, mirrored)."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        sound = container.add_stream("aac", 8000) if audio else None
        stream = container.add_stream(codec, 10, options, time_base=_MILLISECOND)
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = picture(0).shape
        encoder.pix_fmt = pix_fmt
        if display:
            stream.set_display_rotation(*display)
        for number, time in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame.pts, frame.time_base = time, _MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 56000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode(None))
    return path


def loop_clip(source, path, seconds):
    """Repeat a clip's packets for about this long. Returns the number of frames."""
    with av.open(str(source)) as clip, av.open(str(path), "w") as looped:
        stream = clip.streams.video[0]
        copy = looped.add_stream_from_template(stream)
        packets = [(bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in clip.demux(stream)]
        packets.pop()  # the empty one that ends a stream
        start = packets[0][2]
        period = sum(duration for _, _, _, duration, _ in packets)
        for frames in count():
            lap, position = divmod(frames, len(packets))
            data, pts, dts, duration, keyframe = packets[position]
            if (dts - start + lap * period) * stream.time_base >= seconds:
                break
            packet = av.Packet(data)
            packet.pts, packet.dts = pts + lap * period, dts + lap * period
            packet.duration, packet.is_keyframe = duration, keyframe
            packet.time_base, packet.stream = stream.time_base, copy
            looped.mux(packet)
    return frames
