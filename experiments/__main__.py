"""Make the manual's tables, and store each one with its commit, processor and minutes.

It goes on where it stopped. docs/results/index.md says what DATA holds.
"""

import argparse
import json
import warnings
import zlib
from pathlib import Path

import torch

import ppl_models as ppl
from experiments import chorales, ht_hvae, markov, norbert, out_of_scope, speed, topics
from experiments.study import ROOT, Rows, Study, current_commit, kept

TABLES = {
    "default": ht_hvae.default,
    "networks": ht_hvae.networks,
    "likelihood": ht_hvae.likelihood,
    "steering": ht_hvae.steering,
    "baselines": ht_hvae.baselines,
    "markov": markov.link,
    "regulariser": norbert.regulariser,
    "top": norbert.top,
    "seq2seq": norbert.seq2seq,
    "out-of-scope": out_of_scope.detectors,
    "topics-2000": topics.peers,
    "topics-20000": topics.peers_on_more,
    "passages": topics.passages,
    "intervals": topics.intervals,
    "outliers": topics.outliers,
    "chorales": chorales.deep_markov_model,
    "speed": speed.training,
}


@kept
def table(study: Study, name: str) -> Rows:
    return TABLES[name](study)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--size", choices=["trial", "cpu", "paper"], default="cpu")
    parser.add_argument("--work", type=Path, help="the folder for runs and finished steps")
    args = parser.parse_args(words)
    if unknown := [name for name in args.tables if name not in TABLES]:
        parser.error(f"There is no table {unknown[0]}. The tables are {', '.join(TABLES)}.")
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder.")

    # Other code, data or sizes get another folder, so that nothing stale is taken for finished.
    commit, data = current_commit(), args.data.resolve()
    work = args.work or ROOT / "runs" / f"{commit}-{zlib.crc32(bytes(data)):08x}"
    results = ROOT / "experiments/results" if args.size == "cpu" else work / args.size
    for name in args.tables or TABLES:
        study = Study(data, work / args.size, args.size)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Training was stopped")  # or Ctrl-C would keep the run
            warnings.filterwarnings("ignore", category=ppl.LooseWarning)
            rows = table(study, name)
        result = {
            "commit": commit,
            "processor": torch.cpu.get_capabilities()["cpu_name"],
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
            "threads": torch.get_num_threads(),
            "minutes": round(sum(study.seconds.values()) / 60, 1),
            "rows": rows,
        }
        results.mkdir(exist_ok=True)
        text = json.dumps(result, indent=2, ensure_ascii=False)
        (results / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")
        print(f"{name}: {text}", flush=True)


if __name__ == "__main__":
    main()
