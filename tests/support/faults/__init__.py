"""Faults inside a running site, injected from outside it, and what must hold in spite of them."""

import os
from pathlib import Path

from tests.support.pictures import picture
from tests.support.sites import EVIDENCE, evidence_of, files_in

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
ALWAYS = 1000


class Faults:
    """Start the site with `env`. The places, and what can happen there:

    | `start`: an executor imports its runtime        | kill                                     |
    | `load`: it loads `anomaly_bundle`               | kill                                     |
    | `run`: it runs a blue picture                   | kill, freeze, hang, hold, contaminate,   |
    |                                                 | busy, refuse, nan                        |
    | `before STATE`, `after STATE`: a job's commit   | kill                                     |
    | `file`: a source has renamed, synced or removed | kill                                     |

    Anywhere, `pass` lets one visit go by.
    """

    def __init__(self, directory):
        self._folder = directory / "faults"
        self._folder.mkdir()
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(paths), "TEST_FAULTS": str(self._folder)}

    def arm(self, place, *actions):
        """One action for each visit, in place of any that are left."""
        (self._folder / "released").unlink(missing_ok=True)
        (self._folder / "draft").write_text(" ".join(actions))
        (self._folder / "draft").replace(self._folder / place)

    def left(self, place):
        return len((self._folder / place).read_text().split())

    def release(self):
        """Let go of whatever `hold` holds."""
        (self._folder / "released").touch()


def burst(site, numbers):
    """Drops pictures, every third one red. Gives the outcome that each name must get."""
    expected = {}
    for number in numbers:
        colour, outcome = (GREEN, "CLEAR") if number % 3 else (RED, "FAIL")
        expected[site.drop(f"{number:05}.png", picture(colour, seed=number)).name] = outcome
    return expected


def assert_each_judged_once(site, expected):
    """One result for each image, which is archived beside that very result. Nothing else."""
    results = site.results()
    assert [result["error"] for result in results if result["status"] != "SUCCEEDED"] == []
    assert sorted(result["source"]["relativePath"] for result in results) == sorted(expected)
    assert files_in(site.spool()) == files_in(site.failed()) == []
    assert files_in(site.done()) == sorted(
        name + suffix for name in expected for suffix in ("", ".done", EVIDENCE)
    )
    for result in results:
        name = result["source"]["relativePath"]
        assert result["decision"]["outcome"] == expected[name]
        del result["artifacts"]
        assert evidence_of(site.done() / name)["result"] == result


def job_of(site, name, *states):
    """The job of that image, if it is in one of these states."""
    jobs = site.client.get_queue(states=states, max=500).jobs
    return next((job for job in jobs if job.source.relative_path == name), None)
