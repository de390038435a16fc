"""What the values of a `bundle.json` must mean together."""

import re
from collections.abc import Mapping
from pathlib import Path

from clearline.bundles.bundle_json.schema import (
    BundleJson,
    ClassificationOptions,
    NoOptions,
    PicoOptions,
    Runtime,
    TensorPort,
    convert,
    read_structure,
    refuse,
    require,
)
from clearline.bundles.contents import read_small
from clearline.records import saved_text
from clearline.vision.quantised import ImageOptions

ESPDL_VERSION = "3.3.13"
MAX_LABELS_BYTES = 4 << 20
MAX_PORT_MIB = {"espdl": 4, "onnxruntime": 256}

ResultOptions = NoOptions | ClassificationOptions | PicoOptions


def parse(data: bytes) -> BundleJson:
    """Raises `ModelError` with MANIFEST_INVALID and the field's name."""
    manifest = read_structure(data)
    _check_runtime(manifest.runtime)
    _check_files(manifest)
    for section, ports in (("inputs", manifest.inputs), ("outputs", manifest.outputs)):
        for name, port in ports.items():
            require(0 < len(name.encode()) <= 127, section, f"{name!r} must be 1 to 127 bytes")
            _check_port(port, f"{section}.{name}", MAX_PORT_MIB[manifest.runtime.backend])
    for name, port in manifest.inputs.items():
        if port.adapter.type == "image":
            image_options(name, port, port.adapter.options)
        elif port.adapter.type == "tensor":
            convert(port.adapter.options, NoOptions, f"inputs.{name}.adapter.options")
    result_options(manifest)
    return manifest


def image_options(name: str, port: TensorPort, given: Mapping[str, object]) -> ImageOptions:
    """The options, if they suit the input."""
    field = f"inputs.{name}"
    options = convert(given, ImageOptions, f"{field}.adapter.options")
    axes = dict(zip(options.layout, port.shape, strict=False))
    require(
        len(port.shape) == len(options.layout) and axes.get("N", 1) == 1,
        f"{field}.shape",
        f"does not hold one image in the layout {options.layout}",
    )
    require(
        axes["C"] == options.channels,
        f"{field}.shape",
        f"has {axes['C']} channels in the layout {options.layout}, "
        f"but the color {options.color} has {options.channels}",
    )
    for key in ("mean", "std", "pad"):
        require(
            len(getattr(options, key)) in (1, options.channels),
            f"{field}.adapter.options.{key}",
            "needs one value, or one for each channel",
        )
    _check_quantisation(port, field, options.channels)
    return options


def result_options(manifest: BundleJson) -> ResultOptions | None:
    """None if the result's type is not built in."""
    given = manifest.result.options
    match manifest.result.type:
        case "raw":
            return convert(given, NoOptions, "result.options")
        case "classification":
            classification = convert(given, ClassificationOptions, "result.options")
            _check_classification(manifest, classification)
            return classification
        case "pico-detection":
            pico = convert(given, PicoOptions, "result.options")
            _check_pico(manifest, pico)
            return pico
    return None


def read_labels(path: Path, count: int) -> list[str]:
    field = "result.options.labels"
    data = read_small(path, MAX_LABELS_BYTES, "MANIFEST_INVALID")
    try:
        lines = saved_text(data).removesuffix("\n").split("\n")
    except ValueError as error:
        refuse(field, str(error))
    for number, line in enumerate(lines, 1):
        require(line.strip(), field, f"line {number} is blank")
        require(len(line.rstrip("\r").encode()) < 1024, field, f"line {number} is over 1024 bytes")
    require(len(lines) == count, field, f"has {len(lines)} lines for {count} classes")
    return [line.strip() for line in lines]


def _check_runtime(runtime: Runtime) -> None:
    if runtime.backend == "espdl":
        require(runtime.version == ESPDL_VERSION, "runtime.version", f"must be {ESPDL_VERSION!r}")
        require(runtime.target == "esp32s3", "runtime.target", "must be 'esp32s3'")
    else:
        numbered = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,2}", runtime.version)
        require(numbered, "runtime.version", "must be the oldest ONNX Runtime to use, as '1.17'")
        require(runtime.target == "any", "runtime.target", "must be 'any'")


def _check_files(manifest: BundleJson) -> None:
    _check_path(manifest.model.file, "model.file")
    for path in manifest.assets:
        _check_path(path, "assets")
    require(manifest.model.file not in manifest.assets, "assets", "must not list the model's file")
    if manifest.license:
        require(manifest.license.file in manifest.assets, "license.file", "is not in `assets`")


def _check_path(path: str, field: str) -> None:
    require(
        re.fullmatch(r"[^\\:\x00-\x1f\x7f]{1,200}", path)
        and not {"", ".", ".."} & set(path.split("/")),
        field,
        f"{path!r} must be a relative path of 1 to 200 characters, with no empty, '.' or '..' "
        "segment, backslash, colon or control character",
    )


def _check_port(port: TensorPort, field: str, most_mib: int) -> None:
    require(port.size <= most_mib << 20, f"{field}.shape", f"holds more than {most_mib} MiB")
    if "int" in port.dtype:
        require(port.exponents, f"{field}.exponents", f"must not be empty for {port.dtype}")
    else:
        require(not port.exponents, f"{field}.exponents", f"must be empty for {port.dtype}")


def _check_quantisation(port: TensorPort, field: str, channels: int = 1) -> None:
    require(
        port.dtype in ("int8", "uint8", "int16", "float32"),
        f"{field}.dtype",
        "its adapter needs int8, uint8, int16 or float32",
    )
    require(
        len(port.exponents) in (0, 1, channels) and all(abs(e) <= 126 for e in port.exponents),
        f"{field}.exponents",
        f"its adapter needs {'1' if channels == 1 else f'1 or {channels}'} from -126 to 126",
    )


def _output(manifest: BundleJson, name: str, field: str) -> TensorPort:
    require(name in manifest.outputs, field, f"{name!r} is not in `outputs`")
    _check_quantisation(manifest.outputs[name], f"outputs.{name}")
    return manifest.outputs[name]


def _check_classification(manifest: BundleJson, options: ClassificationOptions) -> None:
    *batch, classes = _output(manifest, options.tensor, "result.options.tensor").shape
    require(batch in ([], [1]), "result.options.tensor", "must have the shape [C] or [1, C]")
    require(options.labels in manifest.assets, "result.options.labels", "is not in `assets`")
    require(
        options.top <= classes, "result.options.top", f"{options.top} exceeds {classes} classes"
    )


def _check_pico(manifest: BundleJson, options: PicoOptions) -> None:
    image = manifest.inputs.get(options.input)
    if not image or image.adapter.type != "image" or "HWC" not in image.adapter.options["layout"]:
        refuse("result.options.input", "must name an image input in the layout NHWC or HWC")
    require(
        options.limit <= options.candidate_limit,
        "result.options.candidate_limit",
        "is less than `limit`",
    )
    height, width, _ = image.shape[-3:]
    used = set()
    for index, stage in enumerate(options.stages):
        field = f"result.options.stages[{index}]"
        tiles = height % stage.stride == width % stage.stride == 0
        require(tiles, f"{field}.stride", f"does not divide the {width}x{height} input")
        for key, name, depth in (("score", stage.score, 1), ("bbox", stage.bbox, 4 * stage.bins)):
            require(name not in used, f"{field}.{key}", f"uses {name!r} a second time")
            used.add(name)
            port = _output(manifest, name, f"{field}.{key}")
            shape = (1, height // stage.stride, width // stage.stride, depth)
            require(
                (port.dtype, port.shape) == ("int8", shape),
                f"{field}.{key}",
                f"with this `stride` and `bins`, {name!r} must be int8 {list(shape)}",
            )
