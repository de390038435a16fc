import av
import numpy as np
import pytest

from clearline.errors import UsageError
from clearline.video.export import export_annotated, export_rerun
from clearline.video.run import run_video
from tests.support.cli import clearline_here
from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import segmentation_bundle


@pytest.fixture(scope="module")
def result(clip, bundle, tmp_path_factory):
    return run_video(clip, bundle, tmp_path_factory.mktemp("results"), every=2)


def test_the_annotated_video_draws_each_frames_box_at_its_time(result, clip, tmp_path):
    output = export_annotated(result, tmp_path / "annotated.mp4", clip)
    with av.open(str(output)) as container:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]
    numbers = range(0, 45, 2)
    assert [time for time, _ in frames] == pytest.approx([n / 10 for n in numbers])
    for n, (_, pixels) in zip(numbers, frames, strict=True):
        drawn = np.abs(pixels[32].astype(int) - colour_picture(n)[32]).max(axis=1) > 30
        borders = [drawn[41:44].any(), drawn[84:87].any()]  # between the thirds
        assert borders == [n < 30, n >= 15]
    assert list(tmp_path.iterdir()) == [output]


def test_an_export_overwrites_nothing_and_needs_the_right_video(result, clip, tmp_path):
    other = write_clip(tmp_path / "other.mp4")
    with pytest.raises(UsageError, match="OUTPUT_EXISTS"):
        export_annotated(result, other, clip)
    with pytest.raises(UsageError, match="VIDEO_MISMATCH"):
        export_annotated(result, tmp_path / "annotated.mp4", other)
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize("pictures", [False, True])
def test_rerun_reads_the_boxes_back_on_the_sessions_timeline(result, clip, tmp_path, pictures):
    reader = pytest.importorskip("rerun.chunk").RrdReader
    output = export_rerun(result, tmp_path / "layer.rrd", clip if pictures else None)
    batches = [chunk.to_record_batch() for chunk in reader(output).stream() if not chunk.is_static]
    rows = [row for batch in batches for row in batch.to_pylist()]
    boxes = sorted(
        (row["session_time"].total_seconds(), *row["Boxes2D:centers"][0])
        for row in rows
        if row.get("Boxes2D:centers")
    )
    expected = [(n / 10, 128 * (n // 15 + 0.5) / 3, 32) for n in range(0, 45, 2)]
    np.testing.assert_allclose(boxes, expected, atol=1e-3)
    assert sum(bool(row.get("EncodedImage:blob")) for row in rows) == (23 if pictures else 0)


def test_the_command_exports_a_sampled_segmentation_both_ways(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("rerun")
    model = segmentation_bundle(tmp_path / "model")
    options = "--pipeline", "segmentation", "--every", 20, "--results", tmp_path
    result = clearline_here("video", "run", clip, "--bundle", model, *options).stdout.strip()
    options = "--from", clip, "--annotated", "a.mp4", "--rerun", "a.rrd"
    assert clearline_here("video", "export", result, *options).stdout == "a.mp4\na.rrd\n"
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == [0, 2, 4]
    assert (tmp_path / "a.rrd").stat().st_size
