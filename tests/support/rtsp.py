"""A real RTSP server on loopback, and a camera that publishes to it."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np
import psutil

from tests.support.programs import program
from tests.support.waiting import eventually

PASSWORD = "s3cret-Pa55"

_OTHER_SERVICES = "rtmp hls webrtc srt moq api metrics pprof playback"
_ENCODERS = {
    "mjpeg": ("mjpeg", "yuvj420p", {"huffman": "default", "force_duplicated_matrix": "1"}),
    "h264": ("libx264", "yuv420p", {"preset": "ultrafast", "tune": "zerolatency"}),
    "hevc": (
        "libx265",
        "yuv420p",
        {"preset": "ultrafast", "tune": "zerolatency", "x265-params": "log-level=none:pools=none"},
    ),
}


class RtspServer:
    """MediaMTX, speaking only RTSP over TCP, to one user. It can be stopped and started again."""

    def __init__(self, folder):
        self._program = program("mediamtx")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        rights = [{"action": "publish"}, {"action": "read"}]
        settings = {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "line", "pass": PASSWORD, "permissions": rights}],
            "paths": {"all_others": {}},
        }
        self._settings = folder / "mediamtx.yml"
        self._settings.write_text(json.dumps(settings))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def url(self, path="camera", password=PASSWORD):
        return f"rtsp://line:{password}@127.0.0.1:{self.port}/{path}"

    def start(self):
        # As variables, because versions differ in their services and refuse an unknown key.
        off = {f"MTX_{service.upper()}": "no" for service in _OTHER_SERVICES.split()}
        self.process = subprocess.Popen(
            [self._program, self._settings], env=off, cwd=self._settings.parent
        )
        sockets = eventually(psutil.Process(self.process.pid).net_connections, seconds=20)
        if [one.laddr for one in sockets] != [("127.0.0.1", self.port)]:
            self.stop()
            raise AssertionError(f"the server listens on more than loopback: {sockets}")

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def camera(url, codec="h264", pixels=None, rate=30, damage=None):
    """Publishes one picture over and over, until the block ends or the server goes away.

    `damage` maps a frame's number and bytes to as many bytes to send.
    """
    pixels = np.full((96, 128, 3), (0, 255, 0), np.uint8) if pixels is None else pixels
    encoder, pixel_format, options = _ENCODERS[codec]
    output = av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"})
    stream = output.add_stream(encoder, rate, options)
    settings = stream.codec_context
    settings.height, settings.width, _ = pixels.shape
    settings.pix_fmt, settings.bit_rate = pixel_format, 4_000_000
    settings.gop_size, settings.thread_count = 10, 1
    output.start_encoding()
    frame = av.VideoFrame.from_ndarray(pixels).reformat(format=pixel_format)
    frame.time_base = Fraction(1, rate)
    done = threading.Event()

    def publish():
        start, frame.pts = time.monotonic(), 0
        with suppress(av.FFmpegError), output:
            while not done.wait(start + frame.pts / rate - time.monotonic()):
                for packet in stream.encode(frame):
                    if damage:
                        packet.update(damage(frame.pts, bytes(packet)))
                    output.mux(packet)
                frame.pts += 1

    thread = threading.Thread(target=publish, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
