import errno

import pytest

from clearline.errors import ClearlineError, InvalidInput, ModelError
from clearline.executor.failures import classify, raise_for

RUN = "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node. "
MESSAGES = {
    ("DEVICE_FAULT", "contaminating"): [
        RUN + "CUDA failure 700: an illegal memory access was encountered ; GPU=0",
        RUN + "CUDA error cudaErrorLaunchFailure:unspecified launch failure",
        RUN + "CUDA failure 709: context is destroyed",
        RUN + "CUDA failure 214: uncorrectable ECC error encountered",
        RUN + "CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED, after CUDA failure 716: misaligned address",
    ],
    ("OUT_OF_MEMORY", "transient"): [
        RUN + "CUDA failure 2: out of memory ; GPU=0",
        RUN + "Failed to allocate memory for requested buffer of size 411041792",
        RUN + "Available memory of 0 is smaller than requested bytes of 256",
        RUN + "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
        "RUNTIME_EXCEPTION : Exception during initialization: std::bad_alloc",
    ],
    ("DEVICE_UNAVAILABLE", "transient"): [
        "CUDA failure 46: CUDA-capable device(s) is/are busy or unavailable",
        "CUDA failure 7000: a code that is yet to be given out",
    ],
    ("GRAPH_REFUSED", "permanent"): [
        "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Got invalid dimensions for input: images",
        "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : Could not find an implementation for Foo(1)",
    ],
    ("INFERENCE_FAILED", "transient"): ["something new", ""],
}


@pytest.mark.parametrize(
    ("message", "expected"), [(text, kind) for kind, texts in MESSAGES.items() for text in texts]
)
def test_a_message_decides_the_class_and_raising_keeps_it(message, expected):
    failure = classify(RuntimeError(message))
    assert (failure.code, failure.class_) == expected
    with pytest.raises(ClearlineError) as caught:
        raise_for(failure)
    assert classify(caught.value) == failure


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_the_host_can_run_out_of_memory_too(error):
    assert classify(error).code == "OUT_OF_MEMORY"


@pytest.mark.parametrize(
    "error",
    [InvalidInput("IMAGE_UNDECODABLE", "out of memory.png"), ModelError("PROVIDER_ORDER", "why")],
)
def test_our_own_errors_are_permanent_whatever_they_say(error):
    assert classify(error).class_ == "permanent"
    with pytest.raises(type(error), match=error.code):
        raise_for(classify(error))


def test_a_message_is_bounded():
    assert len(classify(RuntimeError("x" * 5000)).message) == 1024
