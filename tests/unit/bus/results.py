from clearline.results import Result, ResultModel, ResultSource, Timings
from clearline.vision.outputs import Decision


def result_with(outputs, inference_id="one"):
    return Result(
        schema_version="1.0",
        inference_id=inference_id,
        route_id="line",
        status="SUCCEEDED",
        source=ResultSource("spool", "a.png", 3, "ab" * 32),
        model=ResultModel("m", "1", "sha256:" + "cd" * 32, "onnxruntime", ("none",), None),
        decision=Decision("CLEAR", True, 0.9, None, "pass"),
        outputs=outputs,
        timings_ms=Timings(1.0),
    )
