"""What a `ModelBundle` call costs through a site, against the same call in this process.

python -m tests.benchmarks.leases BUNDLE PICTURE
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import clearline
from clearline.client.hosts import LocalHost
from tests.support.sites import SiteFolder

CALLS = 200


def milliseconds(model, image):
    start = time.perf_counter()
    model.run({model.model.facts.image_input: image})
    return (time.perf_counter() - start) * 1000


def main(bundle, picture):
    images = {"file": picture.read_bytes(), "pixels": np.asarray(Image.open(picture))}
    with tempfile.TemporaryDirectory() as folder:
        site = SiteFolder(Path(folder)).configure(routes=[], models=[]).start()
        try:
            here = clearline.ModelBundle(bundle, host=LocalHost("single"))
            there = clearline.ModelBundle(bundle, site=site.client)
            for name, image in images.items():
                pairs = [[milliseconds(m, image) for m in (here, there)] for _ in range(CALLS)]
                for pick in (statistics.median, min):
                    alone, leased = map(pick, zip(*pairs, strict=True))
                    print(f"{name}, {pick.__name__}: {alone:.1f} ms here, {leased:.1f} ms leased")
        finally:
            site.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
