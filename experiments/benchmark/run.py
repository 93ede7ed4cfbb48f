"""Measure each kind of work beside its peer, and say which targets are met.

    python experiments/benchmark/run.py DATA --out benchmark.json

Each measurement is a process of its own, and the sides take turns. A side that no target needs is
measured once. Those that --out holds already are not made again. Run nothing else meanwhile. Needs
Linux or macOS.
"""

import argparse
import json
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from targets import BENCHMARKS, DIGITS, PRESETS, TARGETS, Side

from ppl_models.cli.printing import markdown

Results = dict[str, list[dict[str, float]]]  # by side, the figures of each repeat


def apart(side: Side, args: argparse.Namespace) -> Any:
    """This process imports no torch, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(measure, side, args).result()


def measure(side: Side, args: argparse.Namespace) -> Any:
    if side.keeps_memory:
        import_module("ppl_models.allocator").keep_freed_memory()
    module, function = side.function.split(".")
    return getattr(import_module(module), function)(args, **side.options)


def spread(values: list[float], digits: int) -> str:
    middle, low, high = (f"{each(values):,.{digits}f}" for each in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def report(results: Results) -> None:
    print("Each figure is the median, least and most of its repeats.\n")
    for name, sides in BENCHMARKS.items():
        if runs := {side.label: results[key] for key, side in sides.items() if key in results}:
            figures = [f for f in DIGITS if any(f in each[0] for each in runs.values())]
            rows = (
                [
                    label,
                    *(
                        spread([r[f] for r in each], DIGITS[f]) if f in each[0] else ""
                        for f in figures
                    ),
                ]
                for label, each in runs.items()
            )
            print(markdown([name, *figures], rows))
    rows = [["", "target", "measured", ""]]
    for target in TARGETS:
        if all(side in results for side in target.sides):
            repeats = zip(*(results[side] for side in target.sides), strict=False)
            values = [target.value(*each) for each in repeats]
            middle = statistics.median(values)
            met = middle <= target.bound if target.at_most else middle >= target.bound
            bound = f"{target.bound:g} or {'less' if target.at_most else 'more'}"
            rows.append(
                [target.label, bound, spread(values, target.digits), "met" if met else "missed"]
            )
    print(markdown(rows[0], rows[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--decoder", default="distilbert/distilgpt2")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--precision", default="auto", help="of training")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    args = parser.parse_args()
    # One card, or Trainer would spread its batches over all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    vars(args).update(PRESETS[args.preset])
    machine = apart(Side("", "probes.machine"), args)
    vars(args).update(device=machine["device"], precision=machine["precision"])
    settings = {k: v for k, v in vars(args).items() if k not in ("data", "out", "only", "repeats")}
    saved = {"settings": settings, "machine": machine, "results": {}}
    if args.out.exists():
        saved = json.loads(args.out.read_text())
        if (saved["settings"], saved["machine"]) != (settings, machine):
            parser.error(f"{args.out} is from other data or settings, or another machine.")
    judged = {side for target in TARGETS for side in target.sides}
    for name in args.only:
        for repeat in range(args.repeats):
            for key, side in BENCHMARKS[name].items():
                if len(saved["results"].get(key, ())) == repeat and (key in judged or not repeat):
                    figures = apart(side, argparse.Namespace(**vars(args), seed=repeat))
                    saved["results"].setdefault(key, []).append(figures)
                    args.out.write_text(json.dumps(saved, indent=1))
    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    report(saved["results"])


if __name__ == "__main__":
    main()
