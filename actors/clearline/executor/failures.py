"""What kind of failure an error is. Importing this loads no array library."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from clearline.errors import ClearlineError, InvalidInput, ModelError
from clearline.results import Failure, FailureClass

INVALID_INPUT_CODES = frozenset(
    {
        "IMAGE_UNDECODABLE",
        "IMAGE_TOO_LARGE",
        "MULTI_FRAME_IMAGE",
        "INPUT_CHANGED",
        "INPUT_MISSING",
        "INPUT_MISMATCH",
    }
)
OUT_OF_MEMORY = "OUT_OF_MEMORY"
DELIVERY_FAILED = "DELIVERY_FAILED"

_UNEXPLAINED = "INFERENCE_FAILED"
_MOST_CHARACTERS = 1024

# Every other code is permanent. The class follows from the code, so it survives `raise_for`.
_CLASSES: dict[str, FailureClass] = {
    "DEVICE_FAULT": "contaminating",
    DELIVERY_FAILED: "transient",
    "DEVICE_UNAVAILABLE": "transient",
    "MODEL_NOT_RESIDENT": "transient",
    OUT_OF_MEMORY: "transient",
    _UNEXPLAINED: "transient",
}

# Patterns in the messages of ONNX Runtime, CUDA, cuDNN and cuBLAS. The first code to match wins.
_SIGNS = {
    "DEVICE_FAULT": (
        r"CUDA failure (214|220|226|70[029]|71[04-9]|999)\b",
        r"illegal (memory access|instruction)|misaligned address|device-side assert",
        r"unspecified launch failure|launch timed out|context is destroyed|uncorrectable",
        r"cudaError(Illegal|Launch(Failure|Timeout)|Misaligned|Assert|ECC|HardwareStack|Unknown)",
        r"CU(DNN|BLAS)_STATUS_(EXECUTION_FAILED|MAPPING_ERROR)|GPU is lost",
    ),
    OUT_OF_MEMORY: (
        r"out of memory|cudaErrorMemoryAllocation|bad_alloc|_STATUS_\w*ALLOC(ATION)?_FAILED",
        r"Failed to allocate memory|Available memory of \d+ is smaller than requested",
    ),
    "DEVICE_UNAVAILABLE": (r"(CUDA|CUDNN|CUBLAS) (failure|error)|busy or unavailable",),
    "GRAPH_REFUSED": (
        r"\[ONNXRuntimeError\] : \d+ : (INVALID_(ARGUMENT|GRAPH|PROTOBUF)|NOT_IMPLEMENTED)",
        r"Required inputs .* are missing",
    ),
}


def failure(code: str, message: str) -> Failure:
    return Failure(code, message[:_MOST_CHARACTERS], _CLASSES.get(code, "permanent"))


def classify(error: BaseException) -> Failure:
    """An error that nothing here explains is transient, so it is retried within its budget."""
    if isinstance(error, ClearlineError):
        return failure(error.code, error.message)
    message = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return failure(OUT_OF_MEMORY, message)
    for code, signs in _SIGNS.items():
        if any(re.search(sign, message) for sign in signs):
            return failure(code, message)
    return failure(_UNEXPLAINED, message)


def blames_device(cause: Failure) -> bool:
    """Whether the failure says nothing about the model or the input."""
    return cause.code in ("DEVICE_FAULT", "DEVICE_UNAVAILABLE", OUT_OF_MEMORY)


@contextmanager
def blaming_model(code: str, complaint: str) -> Iterator[None]:
    """Give the runtime's errors this code, unless the device caused them."""
    try:
        yield
    except Exception as error:  # they share no narrower base
        if blames_device(cause := classify(error)):
            raise_for(cause)
        raise ModelError(code, f"{complaint}: {error}") from error


def raise_for(cause: Failure) -> NoReturn:
    kind = InvalidInput if cause.code in INVALID_INPUT_CODES else ModelError
    raise kind(cause.code, cause.message)
