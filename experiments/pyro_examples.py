"""Train and score three of Pyro's own examples, unchanged, through `ppl.from_pyro`.

    python experiments/pyro_examples.py FOLDER CHORALES agree
    python experiments/pyro_examples.py FOLDER CHORALES train --run runs/dmm
    python experiments/pyro_examples.py FOLDER CHORALES score --run runs/dmm

FOLDER holds vae.py, dmm.py, ss_vae_M2.py and utils/custom_mlp.py from Pyro's repository. CHORALES
is a gzipped JSON object of Bach's chorales, with the keys train, valid and test. A chorale is a
list of steps, and a step a list of MIDI pitches. The images are Fashion-MNIST's, made binary.
"""

import argparse
import gzip
import json
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import ppl_models as ppl
from ppl_models.cli.printing import markdown

# The examples import these for their plots and downloads, which their models do not use.
UNUSED = ("visdom", "utils.mnist_cached", "utils.vae_plots", "pyro.contrib.examples.util")
LOWEST_PITCH, KEYS = 21, 88
SIZES = {"z_dim": 16, "emission_dim": 100, "transition_dim": 64, "rnn_dim": 200}


def example(args: argparse.Namespace, name: str) -> Any:
    sys.modules.update({unused: MagicMock() for unused in UNUSED})
    sys.path.insert(0, str(args.folder))
    return import_module(name)


def chorales(args: argparse.Namespace, part: str) -> list[Tensor]:
    """Each is [steps, keys]."""

    def keys(pitches: list[int]) -> Tensor:
        return torch.isin(torch.arange(KEYS) + LOWEST_PITCH, torch.tensor(pitches)).float()

    pieces = json.loads(gzip.decompress(args.chorales.read_bytes()))[part]
    return [torch.stack([*map(keys, piece)]) for piece in pieces]


def images(args: argparse.Namespace, count: int) -> Tensor:
    content = gzip.decompress((args.images / "train-images-idx3-ubyte.gz").read_bytes())
    pixels = torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=16)
    return (pixels.view(-1, 784)[:count] > 127).float()


def music_model(args: argparse.Namespace) -> tuple[Any, Any]:
    """The deep Markov model, and a collate that makes its four arguments."""
    dmm = example(args, "dmm")

    def collate(pieces: list[Tensor]) -> Any:
        rolls, lengths = pad_sequence(pieces, batch_first=True), torch.tensor([*map(len, pieces)])
        backwards = dmm.poly.reverse_sequences(rolls, lengths)
        packed = pack_padded_sequence(backwards, lengths, batch_first=True, enforce_sorted=False)
        return rolls, packed, dmm.poly.get_mini_batch_mask(rolls, lengths), lengths

    # From even odds, the guide's ReLU RNN overflows in its haste to say that most keys are silent.
    networks, shares = dmm.DMM(**SIZES), torch.cat(chorales(args, "train")).mean(0)
    networks.emitter.lin_hidden_to_input.bias.data = shares.logit(1e-4)
    return networks, collate


def agree(args: argparse.Namespace) -> None:
    """Each trains briefly. Then stock Pyro scores its own two methods, from the same seed."""
    vae, (dmm, collate) = example(args, "vae").VAE(), music_model(args)
    semi = example(args, "ss_vae_M2").SSVAE(hidden_layers=[500], config_enum="parallel")
    enumerating = config_enumerate(semi.guide, "parallel", expand=True)
    pictures, music = images(args, 5000), chorales(args, "train")
    rows = []
    # Our ELBO has a closed-form KL unless the guide's sites are in another order than the model's.
    for name, programs, data, options, objective, stock in [
        ("vae.py", (vae.model, vae.guide), pictures, {}, None, TraceMeanField_ELBO()),
        (
            "dmm.py",
            (dmm.model, dmm.guide),
            music,
            {"collate": collate},
            None,
            TraceMeanField_ELBO(),
        ),
        ("ss_vae_M2.py", (semi.model, enumerating), pictures, {}, TraceEnum_ELBO(), Trace_ELBO()),
    ]:
        model, guide = ppl.from_pyro(*programs, **options)
        settings = {"steps": args.steps, "learning_rate": 1e-3, "objective": objective}
        run = ppl.fit(model, guide, data, **settings)
        losses = [record["loss"] for record in run.history if record["split"] == "valid"]
        batch = model.collate(list(data[:16]))
        torch.manual_seed(0)
        ours = ppl.ELBO().loss(model, guide, batch)
        torch.manual_seed(0)
        with pyro.get_param_store().scope():
            pyros = stock.loss(*programs, *(batch if isinstance(batch, tuple) else [batch]))
        figures = (
            f"{losses[0]:.1f}",
            f"{min(losses):.1f}",
            f"{-ours / 16:.3f}",
            f"{-pyros / 16:.3f}",
        )
        rows.append([f"`{name}`", *figures])
    header = ["example", "validation loss at first", "at best", "our ELBO", "stock Pyro's"]
    print(markdown(header, rows))


def train(args: argparse.Namespace) -> None:
    dmm, collate = music_model(args)
    run = ppl.fit(
        *ppl.from_pyro(dmm.model, dmm.guide, collate=collate),
        chorales(args, "train"),
        valid=chorales(args, "valid"),
        out=args.run,
        minutes=args.minutes,
        batch_size=20,
        learning_rate=1e-3,
        # Its own script also raises the KL's weight from 0.2.
        objective=ppl.ELBO(beta=lambda step: min(0.2 + step / 1500, 1.0)),
    )
    steps = [record for record in run.history if record["split"] == "train"]
    best = next(record for record in reversed(run.history) if record.get("best"))
    print(f"{len(steps):,} steps. Validation was best at step {best['step']:,}.")


def score(args: argparse.Namespace) -> None:
    dmm, collate = music_model(args)
    model, guide = ppl.from_pyro(dmm.model, dmm.guide, collate=collate)
    run, test = ppl.load(args.run, model=model, guide=guide), chorales(args, "test")
    rows = []

    def add(name: str, column: str, pieces: list[Tensor], **options: Any) -> None:
        began, steps = time.monotonic(), torch.tensor([*map(len, pieces)]).numpy()
        with warnings.catch_warnings(action="ignore", category=ppl.LooseWarning):  # it has a column
            table = run.evaluate(pieces, **options).per_document
        rate = table[column].sum() / steps.sum()
        error = (table[column] - rate * steps).sem() / steps.mean()  # over chorales
        loose = "" if column == "elbo" else table.loose.sum()
        minutes = f"{(time.monotonic() - began) / 60:.1f}"
        rows.append([name, len(pieces), f"{rate:.3f} ± {error:.3f}", loose, minutes])
        print(*rows[-1], file=sys.stderr)

    # Annealing is slow on this model, and takes chorales of one length together.
    annealed = [piece for piece in test if not args.lengths or len(piece) in args.lengths]
    for pieces in (test, annealed) if len(annealed) < len(test) else [test]:
        add("ELBO", "elbo", pieces, particles=32)
        add("importance sampling, 500 particles", "log_likelihood", pieces, particles=500)
    add("annealing", "log_likelihood", annealed, estimator="ais")
    print(markdown(["estimate", "chorales", "nats a step", "loose", "minutes"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("chorales", type=Path)
    parser.add_argument("work", choices=["agree", "train", "score"])
    parser.add_argument("--images", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--run", type=Path, default=Path("runs/dmm"))
    parser.add_argument("--steps", type=int, default=200, help="for agree")
    parser.add_argument("--minutes", type=float, default=30, help="for train")
    parser.add_argument("--lengths", type=int, nargs="+", help="anneal only chorales of these")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    {"agree": agree, "train": train, "score": score}[arguments.work](arguments)
