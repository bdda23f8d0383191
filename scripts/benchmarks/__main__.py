"""Runs the benchmarks. Each prints its figures; docs/performance.md says how to read them."""

import argparse
from importlib import import_module

NAMES = (
    "control_plane",
    "scale",
    "numa",
    "extenders",
    "volumes",
    "preemption",
    "gangs",
    "queues",
    "rescheduling",
    "packing",
    "colocation",
    "ingestion",
    "prediction",
    "predictors",
    "agent",
    "page",
)

parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; by default all")
parser.add_argument("--quick", action="store_true", help="small sizes, once each")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
for name in arguments.names or NAMES:
    print(f"\n== {name}", flush=True)
    import_module(f"scripts.benchmarks.{name}").run(arguments.quick)
