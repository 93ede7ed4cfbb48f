"""The paper's tables 1 to 7 and a plot, from the rows' results."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from plan import LM, MIXED, OURS, OURS_MIXED, REFINED

from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import Interval, bootstrap, perplexity_ratio

Results = dict[str, dict[str, Any]]
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555")
_AXES = ("self_bleu_4", "bleu_4")
_CONTRASTS = {
    "against the mixture": (OURS, MIXED),
    "with a tighter bound": (REFINED, MIXED),
    "with both mixed": (OURS_MIXED, MIXED),
    "the second seed": (f"{OURS}, seed 1", f"{LM}, seed 1"),
    "the Markov link": (OURS, "HT-VAE"),
    "against Optimus": (OURS, "Optimus"),
    "the hierarchical encoder": ("hierarchical encoder", "flat encoder"),
    "the same, at one KL": ("hierarchical encoder, KL held", "flat encoder, KL held"),
    "with titles": (f"{OURS} with titles", f"{LM} with titles"),
}


def as_page(data: dict[str, Any], searches: dict[str, Any], results: Results) -> str:
    sizes = [f"{each:,}" for each in data["documents"]]
    averages = f"{data['tokens']:.0f}", f"{data['sentences']:.1f}"
    sections = {
        "Table 1: the data": markdown(
            ["training", "validation", "test", "tokens", "sentences"], [[*sizes, *averages]]
        ),
        "The search: validation loss, in nats a token": markdown(
            ["learning rate", *searches],
            (
                [f"{rate:g}", *(f"{losses[rate]:.3f}" for losses in searches.values())]
                for rate in next(iter(searches.values()), ())
            ),
        ),
        "Tables 2 and 3: perplexity, KL and negative log-likelihood": _likelihoods(results),
        "Tables 4 and 5: BLEU and self-BLEU, at a temperature of 1": _bleu(data, results),
        "Table 6: interpolation": _interpolations(results),
        "Table 7: titles": _titles(results),
    }
    return "\n".join(f"## {title}\n\n{text}" for title, text in sections.items())


def plot(data: dict[str, Any], results: Results) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    panel, styles = figure.subplots(), zip(cycle(_COLOURS), cycle("os^Dv<>"))

    def draw(points: list[dict[str, Any]], **style: Any) -> None:
        x, y = ([each[axis] for each in points] for axis in _AXES)
        xerr, yerr = ([each["errors"][axis] for each in points] for axis in _AXES)
        panel.errorbar(x, y, yerr, xerr, elinewidth=0.6, **style)

    for (name, points), (colour, marker) in zip(_with(results, "writing"), styles, strict=False):
        draw(points, color=colour, marker=marker, label=name, markersize=5)
        # A number beside each point would be unreadable, as the curves lie on each other.
        draw(points[-1:], color=colour, marker=marker, markersize=9, markerfacecolor="white")
    draw([data["real"]], fmt="k*", markersize=12, label="held-out text")
    panel.set(
        xlabel="self-BLEU-4: lower is more varied", ylabel="BLEU-4: higher is more like real text"
    )
    temperatures = ", ".join(f"{each:g}" for each in data["settings"]["preset"]["temperatures"])
    title = f"temperatures {temperatures};\nthe last is hollow"
    figure.legend(loc="outside right center", title=title, fontsize=8, title_fontsize=8)
    return figure


def _likelihoods(results: Results) -> str:
    scored = dict(_with(results, "likelihood"))

    def ratio(one: str, other: str) -> str:
        if other not in scored or one == other:
            return ""
        columns = (scored[one]["log_likelihood"], scored[other]["log_likelihood"])
        return _interval(perplexity_ratio(*map(np.array, (*columns, scored[one]["tokens"])), 0), 3)

    def row(name: str, own: dict[str, Any]) -> list[str]:
        nll = -np.mean(own["log_likelihood"])
        kl = [np.mean(own.get(level, 0)) for level in ("kl_global", "kl_local")]
        return [
            name,
            f"{np.exp(nll / np.mean(own['tokens'])):.2f}",
            "" if "titles" in results[name] else ratio(name, LM),
            f"{kl[0]:.1f} + {kl[1]:.1f}" if any(kl) else "",
            f"{nll:.1f}",
        ]

    header = ["", "perplexity", f"times that of {LM}", "KL, global + local", "nats a document"]
    contrasts = (
        [f"{about}: {one} over {other}", ratio(one, other)]
        for about, (one, other) in _CONTRASTS.items()
        if {one, other} <= scored.keys()
    )
    tables = (
        markdown(header, (row(*each) for each in scored.items())),
        markdown(["", "ratio of perplexities"], contrasts),
    )
    return "\n".join(tables)


def _bleu(data: dict[str, Any], results: Results) -> str:
    names = [f"{kind}_{n}" for kind in ("bleu", "self_bleu") for n in (2, 3, 4)]
    points = {
        name: next(each for each in own if each["temperature"] == 1)
        for name, own in _with(results, "writing")
    } | {"held-out text": data["real"]}
    header = [name.replace("bleu", "BLEU").replace("_", "-") for name in names]
    return markdown(
        ["", *header],
        (
            [row, *(f"{own[name]:.3f} ± {own['errors'][name]:.3f}" for name in names)]
            for row, own in points.items()
        ),
    )


def _interpolations(results: Results) -> str:
    rows, texts = [], []
    for name, own in _with(results, "interpolation"):
        leanings = np.array(own["leanings"])
        means = ", ".join(f"{each:+.3f}" for each in leanings.mean(0))
        rows.append([name, means, _interval(_mean(leanings[:, -1] - leanings[:, 0]), 3)])
        stops = [f"{at:.2f}" for at in np.linspace(0, 1, len(own["texts"]))]
        texts.append(_quoted(f"{name}, between two draws from the prior", stops, own["texts"]))
    header = ["", "cosine to the end less that to the start, at each stop", "last less first"]
    return "\n".join([markdown(header, rows), *texts])


def _titles(results: Results) -> str:
    titled = dict(_with(results, "titles"))
    rows = (
        [name, _interval(_mean(100 * np.array(own["first"])), 0), f"{100 / len(own['first']):.0f}"]
        for name, own in titled.items()
    )
    table = markdown(["", "nearest to its title's own document, %", "by chance"], rows)
    return "\n".join(
        [table, *(_quoted(n, own["titles"], own["texts"]) for n, own in titled.items())]
    )


def _with(results: Results, measure: str) -> Iterator[tuple[str, Any]]:
    return ((name, own[measure]) for name, own in results.items() if measure in own)


def _mean(values: np.ndarray) -> Interval:
    return bootstrap(lambda at: values[at].mean(), len(values), 0)


def _interval(interval: Interval, digits: int) -> str:
    return "{} ({} to {})".format(*(f"{each:.{digits}f}" for each in interval))


def _quoted(about: str, labels: Sequence[str], texts: Sequence[str]) -> str:
    """As an indented block, in which nothing is markup."""
    indents = {"initial_indent": "    ", "subsequent_indent": "      "}
    blocks = (
        textwrap.fill(f"{label}: {text}", 120, **indents)
        for label, text in zip(labels, texts, strict=True)
    )
    return f"{about}:\n\n" + "\n\n".join(blocks) + "\n"
