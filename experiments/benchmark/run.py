"""Measure each kind of work beside its peer, and beside an earlier version of this package.

    python experiments/benchmark/run.py DATA --out benchmark.json --before FOLDER

FOLDER holds the package ppl_models of that version, as `pip install --no-deps --target` leaves it.
Each measurement is a process of its own, and the sides take turns. Those that --out holds already
are not made again. Run nothing else meanwhile. Needs Linux or macOS.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from sides import BENCHMARKS, DIGITS, PRESETS, RATIOS, Side

Results = dict[str, list[dict[str, float]]]  # by side, the figures of each repeat


def apart(side: Side, args: argparse.Namespace) -> Any:
    """This process imports no torch, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(measure, side, args).result()


def measure(side: Side, args: argparse.Namespace) -> Any:
    if side.is_before:
        sys.path.insert(0, str(args.before))
        assert Path(import_module("ppl_models").__file__).is_relative_to(args.before)
    if side.keeps_memory:
        import_module("ppl_models.cli.main").keep_freed_memory()
    module, function = side.function.split(".")
    return getattr(import_module(module), function)(args, **side.options)


def spread(values: list[float], digits: int) -> str:
    middle, low, high = (f"{each(values):,.{digits}f}" for each in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def figures(results: Results) -> Iterator[list[list[str]]]:
    """A table for each kind of work."""
    for name, sides in BENCHMARKS.items():
        if runs := {side.label: results[key] for key, side in sides.items() if key in results}:
            shown = [f for f in DIGITS if any(f in each[0] for each in runs.values())]
            yield [[name, *shown]] + [
                [label, *(_of(each, f) for f in shown)] for label, each in runs.items()
            ]


def _of(repeats: list[dict[str, float]], figure: str) -> str:
    return spread([r[figure] for r in repeats], DIGITS[figure]) if figure in repeats[0] else ""


def ratios(results: Results) -> list[list[str]]:
    rows = [["work", "measure", "ours", "peer", "ours over the peer's"]]
    for work, ours, peer, in_words, figure in RATIOS:
        if ours in results and peer in results:
            pairs = zip(results[ours], results[peer], strict=False)
            ratio = spread([one[figure] / other[figure] for one, other in pairs], 2)
            rows.append([work, figure, _of(results[ours], figure), in_words, ratio])
    return rows


def report(results: Results) -> None:
    from ppl_models.cli.printing import markdown  # not before a child has chosen its version

    print("Each figure is the median, least and most of its repeats.\n")
    for header, *rows in (*figures(results), ratios(results)):
        print(markdown(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--before", type=lambda path: Path(path).absolute(), metavar="FOLDER")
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
    free = ("data", "out", "only", "repeats", "before")
    settings = {name: value for name, value in vars(args).items() if name not in free}
    saved = {"settings": settings, "machine": machine, "results": {}}
    if args.out.exists():
        saved = json.loads(args.out.read_text(encoding="utf-8"))
        if (saved["settings"], saved["machine"]) != (settings, machine):
            parser.error(f"{args.out} is from other data or settings, or another machine.")
    for name in args.only:
        for repeat in range(args.repeats):
            for key, side in BENCHMARKS[name].items():
                is_due = len(saved["results"].get(key, ())) == repeat
                if is_due and (args.before or not side.is_before):
                    own = argparse.Namespace(**vars(args), seed=repeat, is_before=side.is_before)
                    saved["results"].setdefault(key, []).append(apart(side, own))
                    args.out.write_text(json.dumps(saved, indent=1), encoding="utf-8")
    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    report(saved["results"])


if __name__ == "__main__":
    main()
