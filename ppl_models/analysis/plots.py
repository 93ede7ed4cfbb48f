"""Each plot draws on `ax`, or on a new figure of pyplot's, and returns the axes."""

import textwrap
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.decomposition import PCA

from ppl_models.analysis.calibration import Calibration
from ppl_models.analysis.collapse import Collapse
from ppl_models.analysis.components import Components
from ppl_models.analysis.contents import (
    MISSING,
    as_labels,
    field_values,
    global_means,
    local_site,
    place_of,
)
from ppl_models.analysis.drawing import COLOURS, GREY, LINES, MARKERS, axes_or_new, plain_legend
from ppl_models.analysis.guide_quality import GuideQuality
from ppl_models.analysis.history import figures_in, history_of
from ppl_models.analysis.reading import excerpt
from ppl_models.errors import InputError
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.protocol import offered
from ppl_models.run.posterior import Posterior
from ppl_models.run.run import Run

_MANY = 12  # values, above which numbers are shown on a scale


def plot_training(
    run: Run, metric: str = "loss", *, stage: str | None = None, ax: Axes | None = None
) -> Axes:
    """A run's training and validation curves.

    Args:
        run: With a history. One from a script may have just a `loss` in each record.
        metric: "loss", "kl" for each site's, or any other figure in the records.
        stage: Its name, if not the last.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_training(run, "kl")
    """
    history = history_of(run)
    stages = list(history.stage.unique())
    if not stages:
        raise InputError("This run has no history. A script can give one to Run, as history=.")
    if stage not in (None, *stages):
        raise InputError(f"This run has trained in these stages: {', '.join(stages)}.")
    own = history[history.stage == (stage := stage or stages[-1])]
    if not (names := curves_of(own, metric)):
        has = ", ".join(figures_in(own)) or "none"
        raise InputError(f'The stage {stage} has no metric "{metric}". It has: {has}.')
    ax, is_training, handles, labels = axes_or_new(ax), own.split == "train", [], []
    window = max(1, int(own[names[0]][is_training].count()) // 20)
    for name, colour, marker, line in zip(names, COLOURS, MARKERS, cycle(LINES)):
        level = "" if name == metric else f"{excerpt(name.removeprefix('kl_'), 24)}, "
        train, valid = (own[rows].dropna(subset=name) for rows in (is_training, ~is_training))
        if len(train):
            smooth = train[name].rolling(min(window, len(train)), center=True).mean()
            dots = "." if smooth.count() == 1 else ""
            handles += ax.plot(train.step, smooth, line, color=colour, marker=dots)
            labels.append(f"{level}training")
        if len(valid):
            style: Any = {"color": colour, "marker": marker, "fillstyle": "none", "linestyle": ""}
            handles += ax.plot(valid.step, valid[name], **style)
            labels.append(f"{level}validation")
    averaged = f" (training: means of {window})" if window > 1 else ""
    ax.set_xlabel(f'step in "{excerpt(stage, 30)}"{averaged}', parse_math=False)
    some = f" (the {len(COLOURS)} largest)" if len(names) > len(COLOURS) else ""
    ax.set_ylabel(_with_its_unit(metric, run, own) + some, parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    plain_legend(
        ax, handles, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False
    )
    return ax


def curves_of(records: pd.DataFrame, metric: str) -> list[str]:
    """The figures that make up a metric. Of too many KLs to draw, the largest come first."""
    figures = figures_in(records)
    if metric in figures:
        return [metric]
    names = [name for name in figures if metric == "kl" and name.startswith("kl_")]
    return names if len(names) <= len(COLOURS) else sorted(names, key=lambda k: -records[k].mean())


def _with_its_unit(metric: str, run: Run, records: pd.DataFrame) -> str:
    """Only `fit` records the batches' sizes, so a script's figures have no known unit."""
    name = {"kl": "KL"}.get(metric, excerpt(metric, 40))
    if metric not in ("loss", "kl") or not {"tokens", "documents"} <= {*figures_in(records)}:
        return name
    # In a stage that trains on vectors or counts no tokens, each document counts as one token.
    counts_tokens = (records.tokens - records.documents).abs().max() > 0
    has_vectors = isinstance(run.model, GMVAE) or offered(run.model, "components")
    noun = "vector" if has_vectors and not counts_tokens else "document"
    if metric == "kl":
        return f"KL, nats a {noun}"
    return f"negative ELBO, nats a {'token' if counts_tokens else noun}"


def plot_kl_by_dimension(result: Collapse, *, ax: Axes | None = None) -> Axes:
    """Each site's KL in each of its dimensions, from the largest down.

    Args:
        result: Of `collapse`.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_kl_by_dimension(ppl.analysis.collapse(run, corpus[:4]))
    """
    levels = [level for level in result.levels.values() if len(level.kl_by_dimension)]
    if not levels:
        raise InputError("No site has a KL for each dimension. That takes a continuous latent.")
    ax, handles = axes_or_new(ax), []
    styles = cycle(zip(COLOURS, MARKERS, cycle(LINES)))
    for level, (colour, marker, line) in zip(levels, styles, strict=False):
        kl = level.kl_by_dimension.sort(descending=True).values
        handles += ax.plot(range(1, len(kl) + 1), kl, line, color=colour, marker=marker, ms=3)
    ax.set(xlabel="dimension, in order of its KL", ylabel=f"KL, nats a {result.noun}")
    ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    plain_legend(ax, handles, [level.label.replace("the ", "all ") for level in levels])
    return ax


def plot_kl_by_position(result: Collapse, *, ax: Axes | None = None) -> Axes:
    """The KL at each sentence or step that two documents or more reach, with standard errors.

    Args:
        result: Of `collapse`.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_kl_by_position(ppl.analysis.collapse(run, corpus[:4]))
    """
    if (table := result.by_position.dropna()).empty:
        raise InputError("This takes a site with a term for each sentence or step.")
    ax = axes_or_new(ax)
    ax.errorbar(table.index + 1, table.kl, table.se, color=COLOURS[0], marker="o", capsize=3)
    ax.set(xlabel=f"sentence or step of the {result.noun}", ylabel="KL of its latent, nats")
    ax.set_ylim(min(0, ax.get_ylim()[0]))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return ax


def plot_weights(result: GuideQuality, *, ax: Axes | None = None) -> Axes:
    """Each document's effective sample size and Pareto k, before and after refinement.

    Args:
        result: Of `guide_quality`, with over 20 particles.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_weights(ppl.analysis.guide_quality(run, corpus[:2], refine=1))
    """
    ax, table = axes_or_new(ax), result.per_document
    if not table.pareto_k.count():
        raise InputError("There is no Pareto k to plot: it takes over 20 particles.")
    for at, (label, lead) in enumerate((("the guide", ""), ("refined", "refined_"))):
        style: Any = {"color": COLOURS[at], "marker": MARKERS[at], "label": label}
        ax.scatter(table[f"{lead}ess"], table[f"{lead}pareto_k"], **style)
    ax.axhline(0.7, color="grey", linestyle=":", label="unreliable above")
    ax.set(xlabel=f"effective sample size, of {result.particles} particles", ylabel="Pareto k")
    ax.legend()
    return ax


def plot_calibration(
    result: Calibration,
    site: str | None = None,
    *,
    dimension: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The ranks of a site's true values, with a band that holds all bins 95% of the time.

    A valley shows a guide that is too narrow, a hill one that is too wide, and a slope a bias.
    Dimensions with opposite biases also make a valley, so a biased site has its worst as a line.

    Args:
        result: Of `calibration`.
        site: Its name, if it is not the one with the lowest p-value.
        dimension: Show this one alone.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> found = ppl.analysis.calibration(ppl.Run(toy, ppl.guides.MeanField(toy)), 20)
        >>> ax = ppl.analysis.plot_calibration(found, "z")
    """
    site = result.table.p_value.idxmin() if site is None else site
    if site not in result.ranks:
        raise InputError(f"The site is one of {', '.join(result.ranks)}, not {site!r}.")
    ranks, verdict = result.ranks[site], result.verdicts[site]
    title = f"{excerpt(site, 40)}: {verdict}"
    if dimension is not None:
        if dimension not in ranks.dimensions:
            raise InputError(f'"{site}" has the dimensions 0 to {ranks.dimensions.max()}.')
        ranks, title = ranks.take(dimension), f"{excerpt(site, 40)}, dimension {dimension}"
    ax, bins = axes_or_new(ax), 100 * ranks.histogram()
    edges = np.linspace(0, 1, len(bins) + 1)
    ax.stairs(bins.high, edges, baseline=bins.low, fill=True, color=GREY, label="95% band")
    ax.stairs(bins.share, edges, baseline=None, color=COLOURS[0], linewidth=2, label="ranks")
    if verdict == "biased" and np.ptp(ranks.dimensions):
        worst = 100 * ranks.take(ranks.most_biased).histogram().share
        style: Any = {"color": COLOURS[1], "linestyle": "--", "linewidth": 1.5, "baseline": None}
        ax.stairs(worst, edges, label=f"dimension {ranks.most_biased}", **style)
    ax.set_title(title, parse_math=False)
    ax.set(xlabel="rank of the true value among the guide's draws", xlim=(0, 1))
    ax.set(ylabel="share of the ranks, %", ylim=(0, 1.25 * ax.get_ylim()[1]))
    ax.legend(loc="upper center", ncols=3, frameon=False, fontsize="small")
    return ax


def plot_map(posterior: Posterior, by: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The means of z_t on their first two principal axes.

    Args:
        posterior: Without a z_t, its first site for whole documents is used.
        by: A field of the data to colour by.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_map(run.posterior(labelled), "kind")
    """
    posterior = posterior.whole()
    values = None if by is None else field_values(posterior, by)
    site, means = global_means(posterior)
    ax, points = _project(means, site, ax)
    if values is None:
        ax.scatter(**_xy(points), s=14, color=COLOURS[0])
        return ax
    labels = as_labels(values)
    numbers = pd.to_numeric(labels, errors="coerce")
    if numbers.nunique() > _MANY and numbers.count() == (labels != MISSING).sum():
        ax.scatter(**_xy(points[numbers.isna()]), s=8, color=GREY)
        drawn = ax.scatter(**_xy(points), s=14, c=numbers, cmap="viridis")
        ax.figure.colorbar(drawn, ax=ax).set_label(_short(str(by)), parse_math=False)
        return ax
    common = labels.value_counts().index[: len(COLOURS)]
    others = points[~labels.isin(common)]
    handles: list[Artist] = [
        ax.scatter(**_xy(points[labels == label]), s=16, color=colour, marker=marker, zorder=2)
        for label, colour, marker in zip(common, COLOURS, MARKERS, strict=False)
    ]
    names = [_short(label) for label in common]
    if len(others):
        handles.append(ax.scatter(**_xy(others), s=8, color=GREY, zorder=1))
        names.append("all others")
    place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    plain_legend(ax, handles, names, title=_short(str(by)), fontsize="small", **place)
    return ax


def plot_path(posterior: Posterior, row: int | None = None, *, ax: Axes | None = None) -> Axes:
    """One document's z_i, numbered from 1, among those of all the sentences.

    The beginnings of its first twelve sentences are listed below the axes.

    Args:
        posterior: With a site that has a vector for each sentence.
        row: The document's row in its file, if it is not the first document.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_path(run.posterior(corpus[:5]))
    """
    if not posterior.by_sentence:
        raise InputError("This takes a site with a vector for each sentence, and there is none.")
    site = local_site(posterior)
    posterior = posterior.whole()
    at = place_of(posterior, row)
    means = posterior.joined(site).mean
    ax, points = _project(means.reshape(len(means), -1).numpy(), f"{site}_i", ax)
    own = points[(labels := posterior.labels(site)).index == at]
    ax.scatter(**_xy(points), s=5, color=GREY, label="all sentences")
    ax.plot(
        *own.T, color=COLOURS[0], marker="o", markersize=4, label=f"row {labels.row[[at]].iloc[0]}"
    )
    for number, point in enumerate(own, 1):
        ax.annotate(str(number), point, xytext=(4, 4), textcoords="offset points")
    sentences = labels.text[labels.index == at][:_MANY]
    lines = [f"{number}. {excerpt(text, 64)}" for number, text in enumerate(sentences, 1) if text]
    place: Any = {"xycoords": ax.xaxis.label, "ha": "center", "va": "top", "ma": "left"}
    ax.annotate("\n".join(lines), (0.5, -0.5), fontsize="small", parse_math=False, **place)
    ax.legend()
    return ax


def plot_posterior(
    true: Posterior,
    guide: Posterior,
    row: int | None = None,
    *,
    site: str | None = None,
    dimensions: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """One document's true posterior beside a guide's: each one's mean, and one deviation around it.

    Of a long document, it shows the first piece.

    Args:
        true: From `Run.posterior` with method="ais". Its draws are shown as dots.
        guide: From `Run.posterior`, with the same document.
        row: The document's row in its file, if it is not the first document.
        site: Its name, if it is not the first.
        dimensions: How many to show. They are those in which the two are narrowest.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> true = run.posterior(corpus[:1], method="ais", draws=8)
        >>> ax = ppl.analysis.plot_posterior(true, run.posterior(corpus[:1]))
    """
    if true.weights is None or guide.weights is not None:
        raise InputError(
            'Give the posterior of method="ais" first, and then a guide\'s. Annealing takes a '
            "continuous latent of each document."
        )
    site, own = site or next(iter(true)), true.labels().iloc[at := place_of(true, row)]
    if site in true.by_corpus:
        raise InputError(f'"{site}" belongs to the whole corpus, so both have the guide\'s.')
    other = place_of(guide, own.row)
    if guide.labels().text.iloc[other] != own.text:
        raise InputError(f"The two posteriors have different documents in row {own.row}.")
    ours, theirs = true[site], guide[site]
    if ours.mean[at] is None:
        raise InputError(f'The document in row {own.row} has no "{site}".')
    shape, draws = (
        ours.mean[at].shape,
        ours.draws[:, at] if site in true.by_document else ours.draws[at],
    )
    # Both scales choose, since a few draws alone would choose where they are too narrow by chance.
    shown = (ours.scale[at] * theirs.scale[other]).flatten().argsort()[:dimensions].sort().values
    ax, places = axes_or_new(ax), np.arange(len(shown))
    if draws.shape[1:] == shape:
        dots = draws.reshape(len(draws), -1)[:, shown]
        ax.scatter(np.tile(places - 0.15, len(dots)), dots.flatten(), s=6, color=GREY)
    for n, (label, latent, place) in enumerate(
        (("true posterior", ours, at), ("guide", theirs, other))
    ):
        mean, scale = (each[place].flatten()[shown] for each in latent[:2])
        style: Any = {"color": COLOURS[n], "marker": MARKERS[n], "linestyle": "", "capsize": 2}
        ax.errorbar(places + 0.3 * n - 0.15, mean, scale, label=label, **style)
    names = (",".join(map(str, np.unravel_index(each, shape))) for each in shown.tolist())
    ax.set_xticks(places, [*names], fontsize="small")
    noun = "sentence and dimension" if site in true.by_sentence else "dimension"
    ax.set_xlabel(f"{noun} of {site}, for row {own.row}", parse_math=False)
    ax.set_ylabel("mean ± standard deviation")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def plot_components(result: Components, *, ax: Axes | None = None) -> Axes:
    """Each component's share of the responsibility.

    Args:
        result: Of `components`.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_components(ppl.analysis.components(gmvae_run, vectors))
    """
    ax, table = axes_or_new(ax), result.components.sort_index()
    ax.bar(table.index, 100 * table.share, color=COLOURS[0])
    ax.axhline(100 / len(table), color="grey", linestyle=":", label="the prior's share")
    ax.set(xlabel="component", ylabel="share of the responsibility, %")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.legend()
    return ax


def plot_noise(result: Components, *, ax: Axes | None = None) -> Axes:
    """Each token's noise against how common it is.

    Args:
        result: Of `components`, with tokens.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> found = ppl.analysis.components(gmvae_run, vectors[:4], tokens=["a", "b", "a", "b"])
        >>> ax = ppl.analysis.plot_noise(found)
    """
    if (tokens := result.tokens) is None:
        raise InputError("These vectors have no tokens. Pass tokens= to components.")
    ax = axes_or_new(ax)
    bins = tokens.groupby(np.log2(tokens["count"]).astype(int)).mean()
    ax.scatter(tokens["count"], tokens.noise, s=5, color=GREY, label="a token")
    ax.plot(bins["count"], bins.noise, color=COLOURS[0], marker="o", label="mean")
    ax.set(xscale="log", xlabel="occurrences of the token in this data", ylim=0)
    ax.set(ylabel="noise: squared error over the variance")
    ax.legend()
    return ax


def plot_samples(data: Any, samples: Any, *, ax: Axes | None = None) -> Axes:
    """Two matrices, on the first two principal axes of both together."""
    ax, points = _project(np.vstack([data, samples]), "x", ax)
    parts = zip(("data", "samples"), np.split(points, [len(data)]), strict=True)
    for at, (label, own) in enumerate(parts):
        ax.scatter(**_xy(own), s=6, alpha=0.6, color=COLOURS[at], marker=MARKERS[at], label=label)
    ax.legend()
    return ax


def _project(vectors: np.ndarray, name: str, ax: Axes | None) -> tuple[Axes, np.ndarray]:
    if len(vectors) < 2:
        raise InputError("A map takes two vectors or more.")
    ax, name = axes_or_new(ax), excerpt(name, 30)
    if vectors.shape[1] == 1:
        ax.set_xlabel("place in the data")
        ax.set_ylabel(name, parse_math=False)
        return ax, np.column_stack([np.arange(len(vectors)), vectors])
    pca = PCA(2, svd_solver="full")
    with np.errstate(invalid="ignore"):  # a collapsed posterior has no variance to share out
        points = pca.fit_transform(vectors)
    first, second = np.nan_to_num(pca.explained_variance_ratio_)
    ax.set_xlabel(f"{name}, axis 1 ({first:.0%} of the variance)", parse_math=False)
    ax.set_ylabel(f"axis 2 ({second:.0%})")
    return ax, points


def _xy(points: np.ndarray) -> dict[str, Any]:
    return {"x": points[:, 0], "y": points[:, 1]}


def _short(label: str) -> str:
    line = " ".join(label.split())
    return textwrap.fill(line if len(line) <= 40 else f"{line[:39]}…", 20)
