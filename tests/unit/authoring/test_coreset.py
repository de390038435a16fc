import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clearline.authoring.coreset import coreset
from clearline.authoring.teach import threshold_for


@given(st.integers(0, 2**32), st.integers(1, 40))
def test_a_coreset_keeps_one_of_every_cluster_however_rare(seed, batches):
    random = np.random.default_rng(seed)
    centres = 100 * np.eye(12, dtype=np.float32)
    members = random.permutation([*range(12), *[0] * 500])
    vectors = centres[members] + random.standard_normal((512, 12), np.float32)
    kept = coreset(np.array_split(vectors, batches), 12)
    assert sorted(kept.argmax(axis=1)) == list(range(12))


def test_ten_times_the_images_take_no_more_memory():
    def peak(images):
        random = np.random.default_rng(0)
        tracemalloc.start()
        coreset((random.random((100, 96), np.float32) for _ in range(images)), 64)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(400) < 1.2 * peak(40)


def test_a_defect_among_the_held_out_images_does_not_raise_the_threshold_over_itself():
    good = [8.6, 9.0, 9.4, 8.9, 9.1, 9.9]
    assert max(good) < threshold_for([*good, 16.0]) < 13
