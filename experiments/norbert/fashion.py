"""A deep MLP on Fashion-MNIST, with a regulariser after its first ReLU (section 3)."""

import copy
import gzip
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from study import STYLES, Study, health, signed
from torch import Tensor, nn
from tqdm import trange

import ppl_models as ppl
from ppl_models.cli.printing import markdown
from ppl_models.hardware import pick_device
from ppl_models.run.intervals import bootstrap


class Preset(NamedTuple):
    before: int  # epochs
    after: int
    gmvae_steps: int
    validated: int | None  # images, for the curves


class Result(NamedTuple):
    curve: pd.DataFrame
    test: pd.DataFrame  # for each image
    health: str = ""


PRESETS = {
    "smoke": Preset(2, 1, 2, None),
    "cpu": Preset(160, 80, 3000, 4000),
    "paper": Preset(300, 700, 25_000, None),
}
WIDTHS = (784, 700, 600, 512, 256, 128, 64, 32, 16, 10)
SIZES = {"z_dim": 25, "w_dim": 25, "components": 10, "hidden": 50, "depth": 3}
GMVAES = {"GMVAE, the paper's": SIZES | {"preset": "paper"}, "GMVAE from PCA": SIZES}
DROPOUTS = {"no regulariser": 0.0, "dropout 0.1": 0.1, "dropout 0.5": 0.5}
Images = tuple[Tensor, Tensor]


def read(study: Study) -> tuple[Images, Images, Images]:
    """A fifth of the training file is for training, and the rest for validation (appendix C.1)."""

    def idx(name: str, header: int) -> Tensor:
        raw = gzip.decompress((study.args.data / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header), device=device)

    device = pick_device(study.args.device)
    (x, y), test = (
        (idx(f"{part}-images-idx3", 16).view(-1, 784) / 127.5 - 1, idx(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    )
    cut, most = len(x) // 5, PRESETS[study.preset].validated
    return (x[:cut], y[:cut]), (x[cut:][:most], y[cut:][:most]), test


def new_network(dropout: float, device: torch.device) -> nn.Sequential:
    torch.manual_seed(0)
    first, *others = (nn.Linear(*sizes) for sizes in pairwise(WIDTHS))
    rest = [each for linear in others for each in (linear, nn.ReLU())][:-1]
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), *rest).to(device)


@torch.no_grad()
def score(network: nn.Module, images: Images) -> pd.DataFrame:
    logits, labels = network.eval()(images[0]), images[1].long()
    loss = nn.functional.cross_entropy(logits, labels, reduction="none")
    return pd.DataFrame({"loss": loss.cpu(), "accuracy": 100 * (logits.argmax(1) == labels).cpu()})


def train(network: nn.Module, data: Sequence[Images], epochs: int) -> tuple[pd.DataFrame, Any]:
    """Each epoch's losses, and the weights with the lowest on validation."""
    (x, y), valid, _ = data
    sgd, rows, best = torch.optim.SGD(network.parameters(), lr=0.01), [], None
    order = torch.Generator().manual_seed(0)
    for _ in trange(epochs, unit="epoch", disable=None):
        network.train()
        total = 0.0
        for at in torch.randperm(len(x), generator=order).split(64):
            sgd.zero_grad()
            (loss := nn.functional.cross_entropy(network(x[at]), y[at].long())).backward()
            sgd.step()
            total += loss.item() * len(at)
        rows.append({"training": total / len(x), "validation": score(network, valid).loss.mean()})
        if rows[-1]["validation"] == min(row["validation"] for row in rows):
            best = copy.deepcopy(network.state_dict())
    return pd.DataFrame(rows, index=range(1, epochs + 1)), best


def pretrained(study: Study) -> tuple[Result, Any]:
    """With no regulariser. The weights and test scores are from just before it overfits."""

    def compute() -> tuple[Any, ...]:
        data = read(study)
        network = new_network(0, data[0][0].device)
        curve, best = train(network, data, PRESETS[study.preset].before)
        network.load_state_dict(best)
        return curve, score(network, data[2]), best

    curve, test, best = study.once("MLP", compute)
    return Result(curve, test), best


def continued(study: Study, name: str) -> Result:
    """From the pretrained weights, with the first layer frozen."""

    def compute() -> tuple[Any, ...]:
        data, preset, (before, weights) = read(study), PRESETS[study.preset], pretrained(study)
        network, about = new_network(DROPOUTS.get(name, 0), data[0][0].device), ""
        network.load_state_dict(weights)
        network[0].requires_grad_(False)
        if name in GMVAES:
            settings = {"steps": preset.gmvae_steps, "learning_rate": 1e-3, **GMVAES[name]}
            layer = ppl.add_layer(
                network, "1", data[0][0].split(500), device=study.args.device, **settings
            )
            states = network[0](data[1][0][:2000]).relu().cpu()
            with warnings.catch_warnings(action="ignore", category=ppl.LooseWarning):  # unused
                about = health(layer.run.evaluate(states, particles=1), SIZES["components"])
            layer.save(study.out / name, overwrite=True)
        curve = train(network, data, preset.after)[0]
        curve.index += before.curve.validation.idxmin()
        return curve, score(network, data[2]), about

    return Result(*study.once(f"MLP, {name}", compute))


def plot(results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(1.2 + 2.6 * len(results), 3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        for split, style in zip(result.curve, STYLES, strict=False):
            panel.plot(result.curve[split], label=split, **style | {"marker": ""})
        panel.set(title=name, xlabel="epoch")
    panels[0].set(ylabel="cross-entropy, nats an image", ylim=(0, 2.5))  # chance is 2.3
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def compare(study: Study, figure: str, names: Sequence[str]) -> None:
    """On the test images, after the last epoch."""
    results = {name: continued(study, name) for name in ("no regulariser", *names)}
    study.save(figure, plot(results))
    baseline = results["no regulariser"].test

    def cell(test: pd.DataFrame, measure: str) -> str:
        gaps = (test[measure] - baseline[measure]).to_numpy()
        interval = bootstrap(lambda at: gaps[at].mean(), len(gaps), 0)
        return f"{test[measure].mean():.2f}" + ("" if test is baseline else f", {signed(interval)}")

    results["stopped early"] = pretrained(study)[0]
    print(
        markdown(
            ["", "loss", "accuracy", "explained variance; components in use"],
            (
                [name, cell(each.test, "loss"), cell(each.test, "accuracy"), each.health]
                for name, each in results.items()
            ),
        )
    )
