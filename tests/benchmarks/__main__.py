"""Measure Clearline beside its peers, and write the tables and the plot that the docs use."""

import argparse
import json
import os
from pathlib import Path

from tests.benchmarks import latency, on_a_gpu, on_the_bus, report, scale, sweep, video
from tests.benchmarks.throughput import PEERS, measure_clearline, measure_peer
from tests.benchmarks.workloads import SHAPES, Workload

FOLDER = Path(__file__).parents[2] / "build" / "bench"
TARGETS = (
    latency.lone_image,
    latency.busy_route,
    latency.reload,
    latency.executor_killed,
    latency.leased_call,
    on_the_bus.bus_rate,
    on_the_bus.hint_and_trigger,
    scale.backlog,
    scale.idle_routes,
    scale.start,
    video.recorded_video,
)
SWEEP = (sweep.formats, sweep.families, sweep.long_ledger, sweep.command_line)
ON_A_GPU = (on_a_gpu.speed_ups, on_a_gpu.prepared_tensors, on_a_gpu.corpus)


def throughput(name, workloads, runs):
    workload = workloads[name]
    row = {peer: measure_peer(peer, workload, runs) for peer in PEERS}
    return row | {"Clearline": measure_clearline(workload, runs)}


def main():
    steps = {step.__name__: step for step in (*TARGETS, *SWEEP, *ON_A_GPU)}
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(map(repr, [*SHAPES, *steps]))}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--gpu", action="store_true", help="on the first GPU, with ResNet-50")
    parser.add_argument("--docs", action="store_true", help="rewrite docs/performance.md")
    given = parser.parse_args()
    if unknown := set(given.only) - {*SHAPES, *steps}:
        parser.error(f"there is no benchmark {unknown.pop()!r}")

    FOLDER.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(FOLDER / "cache")
    workloads = {name: Workload(s, given.seed, FOLDER, given.gpu) for name, s in SHAPES.items()}
    saved = FOLDER / ("gpu.json" if given.gpu else "cpu.json")
    measured = json.loads(saved.read_text()) if given.only and saved.exists() else {}
    usual = [name for name, step in steps.items() if given.gpu or step not in ON_A_GPU]
    for name in given.only or [*SHAPES, *usual]:
        if name in SHAPES:
            measured[name] = throughput(name, workloads, given.runs)
        else:
            measured[name] = list(steps[name](workloads))
        print(name, json.dumps(measured[name], ensure_ascii=False), flush=True)
        saved.write_text(json.dumps(measured, indent=1))

    def figures(group):
        return [figure for step in group for figure in measured.get(step.__name__, ())]

    rates = {name: measured[name] for name in SHAPES if name in measured}
    tables = {
        "throughput": report.throughput_table(rates, given.gpu),
        "targets": report.figure_table(figures(TARGETS + ON_A_GPU * given.gpu)),
        "sweep": report.figure_table(figures(SWEEP)),
    }
    print("", *tables.values(), sep="\n\n")
    if given.docs:
        report.write_docs(tables, rates)


main()
