"""Run by every process of a site that has this folder on its PYTHONPATH. It sets the traps.

A trap is a place in the code, and a file of that name says what happens there each time.
"""

import fcntl
import importlib.util
import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(os.environ["TEST_FAULTS"])
MESSAGES = {
    "contaminate": "CUDA failure 700: an illegal memory access was encountered",
    "busy": "CUDA failure 46: CUDA-capable device(s) is/are busy or unavailable",
    "refuse": "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : Could not find an implementation",
}


def next_action(place):
    if not (FOLDER / place).exists():
        return None
    with (FOLDER / place).open("r+") as script:
        fcntl.flock(script, fcntl.LOCK_EX)
        actions = script.read().split()
        script.seek(0)
        script.write(" ".join(actions[1:]))
        script.truncate()
    return actions[0] if actions else None


def reach(place):
    action = next_action(place)
    if action in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    elif action == "hang":
        threading.Event().wait()
    elif action == "hold":
        while not (FOLDER / "released").exists():
            threading.Event().wait(0.02)
    elif action in MESSAGES:
        raise RuntimeError(MESSAGES[action])
    return action


def trap_runtime(runtime):
    reach("start")

    class Session(runtime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            if self.get_outputs()[0].name == "map":
                reach("load")

        def run(self, names, feeds):
            outputs = super().run(names, feeds)
            if "input" not in feeds:
                return outputs
            red, _, blue = feeds["input"].mean(axis=(2, 3)).T
            if ((blue > 0.9) & (red < 0.1)).any() and reach("run") == "nan":
                outputs[0][:] = float("nan")
            return outputs

    runtime.InferenceSession = Session


def trap_commits(database):
    plain = database.transaction

    def counts(db):
        return dict(db.execute("SELECT state, sum(jobs) FROM tallies GROUP BY state"))

    @contextmanager
    def transaction(db):
        before = counts(db)
        with plain(db):
            yield
            entered = [state for state, jobs in counts(db).items() if jobs > before.get(state, 0)]
            for state in entered:
                reach(f"before {state}")
        for state in entered:
            reach(f"after {state}")

    database.transaction = transaction


def trap_files(files):
    def trapped(plain):
        def change(*arguments, **options):
            plain(*arguments, **options)
            if Path("/proc/self/cmdline").read_text().startswith("ray::Source"):
                reach("file")

        return change

    os.fsync, os.unlink = trapped(os.fsync), trapped(os.unlink)
    files.rename_no_replace = trapped(files.rename_no_replace)


class Trapper:
    """Sets a module's traps as soon as it has been imported."""

    traps = {
        "onnxruntime": trap_runtime,
        "clearline.ledger.database": trap_commits,
        "clearline.files": trap_files,
    }

    def find_spec(self, name, *_):
        if not (trap := self.traps.pop(name, None)):
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_trap(module):
            execute(module)
            trap(module)

        spec.loader.exec_module = execute_and_trap
        return spec


sys.meta_path.insert(0, Trapper())
