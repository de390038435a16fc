"""One model over a picture, a folder, a map of inputs or a live source, as a series of records."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from clearline.bundles.bundle_json.adapter import BundleJsonAdapter, as_pixels
from clearline.bundles.bundle_json.schema import TensorPort
from clearline.bundles.model import Input, Port
from clearline.client.adapters import MAX_FILE_BYTES
from clearline.client.model_bundle import Inference, ModelBundle
from clearline.errors import ClearlineError, InvalidInput, ModelError, UsageError
from clearline.names import shown
from clearline.records import Record, from_saved_json
from clearline.sources.named_files import read_input
from clearline.sources.stream_address import is_live
from clearline.vision.limits import IMAGE_SUFFIXES
from clearline.vision.outputs import Decision

MAX_MAP_BYTES = 65_536
MAX_HEX_BYTES = 4096

_FileName = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]+\Z")]


class InferenceRecord(Record, frozen=True, kw_only=True, rename=None):
    schema: int
    event: str
    model_id: str
    model_version: str
    model_handle: int
    source: str
    sequence: int
    frame: object  # a `FrameInfo`; None for a file
    result: Any
    decision: Decision | None = None  # for a `manifest.json` bundle
    transforms: Mapping[str, Any]
    timings: Mapping[str, float]
    stale_frames_dropped: int
    decode_errors: int
    annotated: str | None = None


class Sample(NamedTuple):
    """The inputs of one run, and where they came from."""

    source: str
    stem: Path  # of its annotated picture
    inputs: Mapping[str, Input]
    decode_ms: float
    frame: object = None
    born: float | None = None  # of a frame, on the monotonic clock


class Runner:
    def __init__(
        self, model: ModelBundle, *, count: int, max_age_ms: int, annotate: Path | None = None
    ) -> None:
        self._model = model
        self._count = count
        self._max_age_ms = max_age_ms
        self._annotate = annotate
        adapter = model.model.adapter
        self._manifest = adapter.manifest if isinstance(adapter, BundleJsonAdapter) else None
        self._image_input = model.model.facts.image_input
        self._sequence = self._dropped = self._decode_errors = 0
        if annotate and not self._image_input:
            raise UsageError(
                "SOURCE_INVALID", "--annotate needs a model whose one input is an image"
            )

    def run(self, source: str) -> Iterator[InferenceRecord | ClearlineError]:
        """A bad picture in a folder is yielded, so that the rest go on. Other trouble is raised."""
        path = Path(source)
        if is_live(source):
            yield from self._stream(source)
        elif path.is_dir():
            yield from self._folder(path)
        elif self._image_input and path.suffix.lower() != ".json":
            yield from self._files(path, {self._image_input: path}, path.parent)
        else:
            yield from self._files(path, _read_map(path, self._model.model.inputs), path.parent)

    def _stream(self, source: str) -> Iterator[InferenceRecord]:
        from clearline.sources.frames import LiveFrames

        name = self._only_image("a live source")
        with LiveFrames(source, max_age_ms=self._max_age_ms) as frames:
            for pixels, info, born, decode_ms in islice(frames, self._count or None):
                self._dropped, self._decode_errors = frames.dropped, frames.decode_errors
                stem = Path(f"frame-{self._sequence:06}")
                yield self._infer(Sample(frames.name, stem, {name: pixels}, decode_ms, info, born))

    def _folder(self, folder: Path) -> Iterator[InferenceRecord | ClearlineError]:
        name = self._only_image("a folder")
        for path in _pictures_in(folder, self._annotate):
            try:
                yield from self._files(path, {name: path}, folder)
            except (InvalidInput, ModelError) as error:
                self._decode_errors += isinstance(error, InvalidInput)
                yield error

    def _files(
        self, source: Path, paths: Mapping[str, Path], root: Path
    ) -> Iterator[InferenceRecord]:
        contents = {name: read_input(path, MAX_FILE_BYTES) for name, path in paths.items()}
        try:
            start = time.perf_counter()
            inputs = {name: self._decoded(name, data) for name, data in contents.items()}
            stem = source.relative_to(root).with_suffix("")
            sample = Sample(str(source), stem, inputs, (time.perf_counter() - start) * 1000)
            for _ in range(self._count or 1):
                yield self._infer(sample)
                sample = sample._replace(decode_ms=0)
        except (InvalidInput, ModelError) as error:
            raise type(error)(error.code, f"{source}: {error.message}") from None

    def _decoded(self, name: str, data: bytes) -> Input:
        """A `manifest.json` bundle says how its pictures are decoded, so it is given the file."""
        port = self._manifest and self._manifest.inputs.get(name)
        return as_pixels(data) if port and port.adapter.type == "image" else data

    def _only_image(self, what: str) -> str:
        if self._image_input is None:
            reason = f"{what} needs a model whose one input is an image; give a JSON map of inputs"
            raise UsageError("SOURCE_INVALID", reason)
        return self._image_input

    def _infer(self, sample: Sample) -> InferenceRecord:
        inference = self._model.run(sample.inputs)
        timings = msgspec.structs.asdict(inference.timings)
        timings["decode_ms"] = round(sample.decode_ms, 3)
        if sample.born is not None:
            timings["source_latency_ms"] = round((time.monotonic() - sample.born) * 1000, 3)
        facts = self._model.model.facts
        self._sequence += 1
        return InferenceRecord(
            schema=1,
            event="inference",
            model_id=facts.id,
            model_version=facts.version,
            model_handle=self._model.handle,
            source=shown(os.fsencode(sample.source)),
            sequence=self._sequence - 1,
            frame=sample.frame,
            result=self._result(inference),
            decision=None if self._manifest else inference.decision,
            transforms=inference.transforms,
            timings=timings,
            stale_frames_dropped=self._dropped,
            decode_errors=self._decode_errors,
            annotated=self._draw(self._annotate, sample, inference) if self._annotate else None,
        )

    def _result(self, inference: Inference) -> object:
        if not self._manifest or self._manifest.result.type != "raw":
            return inference.result
        tensors = {
            name: _spelled_out(port, inference.outputs[name].tobytes())
            for name, port in self._manifest.outputs.items()
        }
        return {**inference.result, "tensors": tensors}

    def _draw(self, folder: Path, sample: Sample, inference: Inference) -> str:
        from clearline.client.annotation import save_annotated

        (picture,) = sample.inputs.values()
        path = save_annotated(self._model.model, picture, inference, folder / sample.stem)
        return shown(bytes(path))


def _spelled_out(port: TensorPort, data: bytes) -> dict[str, object]:
    small = len(data) <= MAX_HEX_BYTES
    return msgspec.structs.asdict(port) | {
        "bytes": len(data),
        "encoding": "hex" if small else "sha256",
        "data": data.hex() if small else hashlib.sha256(data).hexdigest(),
    }


def _read_map(path: Path, ports: Sequence[Port]) -> dict[str, Path]:
    data, wanted = read_input(path), [port.name for port in ports]
    try:
        if len(data) > MAX_MAP_BYTES:
            raise ValueError(f"it is over {MAX_MAP_BYTES} bytes")
        names = from_saved_json(data, dict[str, _FileName])
    except ValueError as error:
        reason = f"{path} is not a JSON map from each input's name to a file: {error}"
        raise UsageError("SOURCE_INVALID", reason) from None
    if names.keys() != set(wanted):
        raise UsageError("INPUT_MISMATCH", f"{path} must have exactly the keys {wanted}")
    return {name: path.parent / file for name, file in names.items()}


def _pictures_in(folder: Path, annotated: Path | None) -> list[Path]:
    """At any depth, but for hidden files and the folder that this run draws into."""
    found, skipped = [], annotated and annotated.resolve()
    for parent, folders, files in os.walk(folder, onerror=_raise):
        below = (Path(parent, name) for name in folders if name[0] != ".")
        folders[:] = [path.name for path in below if path.resolve() != skipped]
        paths = (Path(parent, name) for name in files if name[0] != ".")
        found += [path for path in paths if path.suffix[1:].lower() in IMAGE_SUFFIXES]
    if not found:
        raise UsageError("SOURCE_INVALID", f"there are no pictures in {folder}")
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error
