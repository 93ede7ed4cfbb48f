"""What the scripts for the NoRBERT paper share: their arguments, and results that are kept."""

import argparse
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.printing import markdown
from ppl_models.data.files import OutputFile
from ppl_models.run.intervals import Interval

T = TypeVar("T")
# They differ in greyscale too.
STYLES = [
    {"color": "#0072B2", "marker": "o", "linestyle": "-"},
    {"color": "#E69F00", "marker": "s", "linestyle": "--"},
    {"color": "#009E73", "marker": "^", "linestyle": ":"},
    {"color": "#CC79A7", "marker": "D", "linestyle": "-."},
]


class Study:
    """Scripts with the same --out and --preset share their runs, and resume where they stopped."""

    def __init__(self, about: str, results: Mapping[str, str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=about)
        if results:
            each = "; ".join(f"{name}: {shows}" for name, shows in results.items())
            parser.add_argument("result", choices=results, metavar="RESULT", help=each)
        parser.add_argument("data", type=Path, help="a folder: see docs/results/norbert.md")
        parser.add_argument("--preset", choices=["smoke", "cpu", "paper"], default="cpu")
        parser.add_argument("--out", type=Path, required=True)
        parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
        parser.add_argument("--judge", default="openai-community/gpt2")
        parser.add_argument("--device", default="auto")
        self.args = parser.parse_args()
        self.preset, self.out = self.args.preset, self.args.out / self.args.preset
        self.out.mkdir(parents=True, exist_ok=True)
        keep_freed_memory()
        models = self.args.encoder, self.args.judge
        if (kept := self.once("models", lambda: models)) != models:
            parser.error(f"{self.out} holds results of {' and '.join(kept)}. Choose another --out.")

    def once(self, name: str, compute: Callable[[], T]) -> T:
        file = self.out / f"{name}.pickle"
        if not file.exists():
            print(f"Computing {name}", file=sys.stderr)
            with OutputFile(file, overwrite=True).writing() as partial:
                partial.write_bytes(pickle.dumps(compute()))
        return pickle.loads(file.read_bytes())

    def sentences(self, corpus: str) -> tuple[ppl.Corpus, ppl.Corpus, ppl.Corpus]:
        """Training, validation and test. Test sentences that training has too are left out."""
        folder = self.args.data / corpus
        train, test = (ppl.Corpus.read(folder / f"{name}.txt") for name in ("train", "test"))
        if (folder / "valid.txt").exists():
            valid = ppl.Corpus.read(folder / "valid.txt")
        else:
            train, valid = train.split(0.97, 0.03)
        seen = {text.lower() for text in (*train.texts, *valid.texts)}
        # By their hash, since neighbours in the file are alike and a preset may take the first few.
        new = sorted((d for d in test if d.text.lower() not in seen), key=lambda d: d.digest)
        return train, valid, ppl.Corpus(new)

    def run(self, name: str, build: Callable[[], Any], corpus: str, **settings: Any) -> ppl.Run:
        """The trained run. `parts` replaces the corpus's own; the other settings are `fit`'s."""
        folder, device, parts = self.out / name, self.args.device, settings.pop("parts", None)

        def train() -> list[dict[str, Any]]:
            texts, valid, _ = parts or self.sentences(corpus)
            where = {"out": folder, "resume": folder.exists(), "device": device}
            torch.manual_seed(settings.get("seed", 0))
            return ppl.fit(build(), None, texts, valid=valid, **where, **settings).history

        # Ctrl-C would return an unfinished run, with this warning.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Training was stopped")
            self.once(f"{name} history", train)
        return ppl.load(folder, device=device)

    def save(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=110)
        print(f"Wrote {self.out / name}.png", file=sys.stderr)


def signed(interval: Interval, scale: float = 1, digits: int = 2) -> str:
    estimate, low, high = (f"{scale * each:+.{digits}f}" for each in interval)
    return f"{estimate} ({low} to {high})"


def cell(scores: Any, baseline: Any, measure: str) -> str:
    """The figure, and how far it is above the baseline's. Accuracies are in percent."""
    scale = 100 if "accuracy" in measure else 1
    own = f"{scale * getattr(scores, measure):.2f}"
    if scores is baseline:
        return own
    return f"{own}, {signed(scores.against(baseline)[measure], scale)}"


def health(scores: Any, components: int | None) -> str:
    if components is None:
        return ""
    return f"{scores.explained_variance:.2f}; {scores.components_in_use} of {components}"


def print_scores(scored: Mapping[str, Any], measures: Sequence[str]) -> None:
    """The first is the baseline."""
    first = next(iter(scored.values()))
    print(
        f"{first.masking}: {first.documents:,} sentences with {first.masked:,} masks. "
        f"Copying scores {first.copy_accuracy:.2%}.\n"
    )
    print(
        markdown(
            ["", *measures, "explained variance; components in use"],
            (
                [
                    name,
                    *(cell(each, first, measure) for measure in measures),
                    health(each, each.components),
                ]
                for name, each in scored.items()
            ),
        )
    )


def print_examples(scored: Mapping[str, Any], least_words: int = 1) -> None:
    """The first six sentences with masks, whatever the models made of them."""
    first = next(iter(scored.values())).texts
    is_long = first.reference.str.split().str.len() >= least_words
    for at in first.index[is_long & (first.reference != first.given)][:6]:
        lines = {"source": first.reference[at], "given": first.given[at]}
        lines |= {name: each.texts.written[at] for name, each in scored.items()}
        print(*(f"    {name:>12}: {text}" for name, text in lines.items()), "", sep="\n")
