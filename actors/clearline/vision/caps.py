"""Size caps, which apply only after the rules have seen everything."""

from msgspec.structs import replace

from clearline.vision.outputs import Outputs


def cap(outputs: Outputs, most: int) -> Outputs:
    """Keep the `most` best classes or detections, or the largest segments."""
    segments = outputs.segments
    if max(len(outputs.classes), len(outputs.detections), len(segments)) <= most:
        return outputs
    largest = set(sorted(segments, key=lambda label: -segments[label].pixels)[:most])
    return replace(
        outputs,
        truncated=True,
        classes=outputs.classes[:most],
        detections=outputs.detections[:most],
        segments={label: segment for label, segment in segments.items() if label in largest},
    )
