"""Short trainings that change one setting at a time, to choose the defaults on validation data.

    python experiments/tune.py TRAIN VALID --out tuning.jsonl

Each result is added to --out when it is known, and a trial that is there already is not run again.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Spelled out, so that the trials stay the same when a default moves. A later flag wins.
START = "--preset paper --learning-rate 2e-4 --new-learning-rate 1e-3"
TRIALS = [
    *(f"ht-hvae {START} --learning-rate {rate}" for rate in ("2e-4", "5e-4", "1e-4")),
    *(f"lm --learning-rate {rate}" for rate in ("2e-4", "5e-4", "1e-4")),
    f"ht-hvae {START} --new-learning-rate 3e-3",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", default="60")
    args = parser.parse_args()
    args.out.touch()
    done = {json.loads(line)["trial"] for line in args.out.read_text(encoding="utf-8").splitlines()}
    for trial in (trial for trial in TRIALS if trial not in done):
        model, *flags = trial.split()
        with tempfile.TemporaryDirectory() as run:
            command = [sys.executable, "-m", "ppl_models", "train", model, args.train, *flags]
            command += ["--valid", args.valid, "--steps", args.steps, "--out", run, "--json"]
            result = json.loads(subprocess.check_output(command))
        del result["run"]
        with args.out.open("a", encoding="utf-8") as file:
            print(json.dumps({"trial": trial, **result}), file=file)
        print(f"{result['valid_loss']:.4f}  {trial}", flush=True)


if __name__ == "__main__":
    main()
