"""A live stream or camera, read so that only its newest frame is ever held."""

import logging
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias

import av
import av.logging
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from clearline.errors import ClearlineError, InvalidInput
from clearline.records import Record
from clearline.sources.stream_address import StreamAddress
from clearline.video.pictures import ANY_TITLE
from clearline.vision.decode import decode

log = logging.getLogger(__name__)

MAX_BAD_FRAMES = 5  # in a row
FIRST_BACKOFF_SECS = 0.25
LONGEST_BACKOFF_SECS = 10.0
_KEY_FRAME_PATIENCE_SECS = 60
_PARTING_SECS = 0.5  # FFmpeg cannot be interrupted, so a silent stream's reader ends on its own

# Probing would hold frames back, and the session's description already names the codec.
_NO_PROBING = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
_RTSP = {"rtsp_transport": "tcp", "allowed_media_types": "video", **_NO_PROBING}
_CAMERA = {"timestamps": "abs", **_NO_PROBING}


class FrameInfo(Record, frozen=True, rename=None):
    timestamp_us: int  # since the epoch: capture time for a camera, arrival for RTSP
    width: int
    height: int
    codec: str
    rtp_timestamp: int | None = None  # 90 kHz ticks since the connection began


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]
    info: FrameInfo
    born: float  # `timestamp_us` on the monotonic clock
    decode_ms: float


_Packet: TypeAlias = "av.Packet[av.VideoStream]"
_Content = bytes | av.VideoFrame  # a JPEG stays compressed until it is wanted


class _Held(NamedTuple):
    content: _Content
    codec: str
    ticks: int | None
    timestamp: float
    born: float


class LiveFrames:
    """Iterate for fresh frames until `close`, which any thread may call.

    Raises STREAM_UNAVAILABLE if the stream cannot be opened, ends or goes silent, unless it is to
    `reconnect`; and STREAM_UNDECODABLE at the fifth bad frame in a row, or after `bad_jpegs`.
    """

    def __init__(
        self,
        source: str,
        *,
        max_age_ms: int = 250,
        reconnect: bool = False,
        silence: float = 5,
        bad_jpegs: int = MAX_BAD_FRAMES,
    ) -> None:
        self._address = StreamAddress(source)
        self.name = self._address.name
        self.dropped = 0  # replaced by a newer frame, too old, or built on a bad one
        self.decode_errors = 0
        self.reconnects = 0
        self.last_error: str | None = None  # why it is not connected
        self._max_age = max_age_ms / 1000 or float("inf")
        self._reconnect = reconnect
        self._silence = silence
        self._bad_jpegs = bad_jpegs
        self._backoff = FIRST_BACKOFF_SECS
        self._bad_in_a_row = 0
        self._held: _Held | None = None
        self._failure: ClearlineError | None = None
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read, name="frames", daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Frame]:
        while held := self._take():
            if frame := self._open(held):
                yield frame

    def close(self) -> None:
        self._end(None)
        self._reader.join(_PARTING_SECS)

    def _take(self) -> _Held | None:
        with self._changed:
            while not self._closed.is_set():
                held, self._held = self._held, None
                if held is None:
                    self._changed.wait()
                elif time.monotonic() - held.born <= self._max_age:
                    return held
                else:
                    self.dropped += 1
        if self._failure:
            raise self._failure
        return None

    def _open(self, held: _Held) -> Frame | None:
        start = time.perf_counter()
        try:
            if isinstance(held.content, bytes):
                pixels = decode(held.content).rgb8()
            else:
                pixels = held.content.to_ndarray(format="rgb24").astype(np.uint8, copy=False)
        except InvalidInput:
            self._count_bad_frame(self._bad_jpegs)
            return None
        except av.FFmpegError:
            self._count_bad_frame()
            return None
        self._bad_in_a_row = 0
        height, width, _ = pixels.shape
        info = FrameInfo(round(held.timestamp * 1e6), width, height, held.codec, held.ticks)
        return Frame(pixels, info, held.born, (time.perf_counter() - start) * 1000)

    def _count_bad_frame(self, most: int = MAX_BAD_FRAMES) -> None:
        self.decode_errors += 1
        self._bad_in_a_row += 1
        if self._bad_in_a_row >= most:
            reason = f"{self.name}: {most} frames in a row could not be decoded"
            self._end(InvalidInput("STREAM_UNDECODABLE", reason))

    def _end(self, failure: ClearlineError | None) -> None:
        with self._changed:
            if not self._closed.is_set():
                self._failure, self._held = failure, None
                self._closed.set()
                self._changed.notify_all()

    def _read(self) -> None:
        try:
            while True:
                self.last_error = self._read_connection()
                if not self._reconnect or self._closed.is_set():
                    return
                log.warning("%s: %s; retrying in %g s", self.name, self.last_error, self._backoff)
                if self._closed.wait(self._backoff):
                    return
                self._backoff = min(2 * self._backoff, LONGEST_BACKOFF_SECS)
                self.reconnects += 1
        finally:
            self._end(ClearlineError("STREAM_UNAVAILABLE", f"{self.name}: {self.last_error}"))

    def _read_connection(self) -> str:
        """Read until it ends, and say why. FFmpeg's errors and logs quote the URL, so none pass."""
        try:
            with av.logging.Capture() as muffled, self._connect() as container:
                if not container.streams.video or not container.streams.video[0].codec_context:
                    return "it carries no video that can be decoded"
                for packet, content in self._contents(container):
                    muffled.clear()
                    if self._closed.is_set():
                        break
                    self._hold(packet, content)
        except (av.error.ExitError, TimeoutError):
            return "it has gone silent"
        except av.FFmpegError as error:
            return str(error.strerror)
        return "it has ended"

    def _connect(self) -> InputContainer:
        kind, options = ("v4l2", _CAMERA) if self._address.is_camera else ("rtsp", _RTSP)
        container: InputContainer = av.open(
            self._address.location, "r", kind, options, timeout=self._silence, **ANY_TITLE
        )
        return container

    def _contents(self, container: InputContainer) -> Iterator[tuple[_Packet, _Content | None]]:
        """Each packet, with the picture that it completes if that can be trusted."""
        video = container.streams.video[0]
        video.codec_context.options = {"err_detect": "explode"}  # concealed damage looks real
        joined = sound = False
        last_sound = time.monotonic()
        for packet in container.demux(video):
            if not packet.size:
                return
            if video.codec_context.name == "mjpeg":
                yield packet, bytes(packet)
                continue
            joined, sound = joined or packet.is_keyframe, sound or packet.is_keyframe
            pictures = _decoded(packet) if joined else []
            if pictures is None:
                sound = False
                self._count_bad_frame()
            elif pictures and sound:
                self._bad_in_a_row, last_sound = 0, time.monotonic()
                yield from ((packet, picture) for picture in pictures)
                continue
            if time.monotonic() - last_sound > _KEY_FRAME_PATIENCE_SECS:
                raise TimeoutError
            yield packet, None

    def _hold(self, packet: _Packet, content: _Content | None) -> None:
        now, age, ticks = time.time(), 0.0, packet.pts
        if self._address.is_camera and ticks:
            age, ticks = now - ticks / 1e6, None
        codec = packet.stream.codec_context.name
        with self._changed:
            if self._held or content is None:
                self.dropped += 1
            if content is not None:
                self._held = _Held(content, codec, ticks, now - age, time.monotonic() - age)
                self.last_error, self._backoff = None, FIRST_BACKOFF_SECS
                self._changed.notify_all()


def _decoded(packet: _Packet) -> list[av.VideoFrame] | None:
    """None if the packet is damaged."""
    try:
        pictures = packet.decode()
    except av.FFmpegError:
        return None
    return None if any(picture.is_corrupt for picture in pictures) else pictures
