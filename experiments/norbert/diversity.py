"""How varied the imputations are, against how plausible another language model finds them.

Variety is the chance that two samples fill a mask with different words. Plausibility is the judge's
log p of the filled sentence less that of the original, for each mask.
"""

import re
from functools import cache
from itertools import combinations

import berts
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from study import STYLES, Study, signed

import ppl_models as ppl
from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import bootstrap

SIZES = {"smoke": (6, 2), "cpu": (60, 3), "paper": (2000, 8)}  # sentences, and samples of each
# Each curve's run, its layer's output, and its temperatures.
CURVES = {
    "BERT": ("BERT", None, (0, 0.25, 0.5, 1)),
    "1-Deep": ("1-Deep", None, (0, 0.5)),
    "Top": ("Top", None, (0, 0.5)),
    "Top, noisy": ("Top", "noisy", (0,)),
}


def differing(template: str, texts: list[str]) -> float:
    """At how many masks two of these texts differ, on average."""
    pattern = "(.+?)".join(map(re.escape, template.split("[MASK]")))
    words = [re.fullmatch(pattern, text).groups() for text in texts]
    return np.mean([np.not_equal(*pair).sum() for pair in combinations(words, 2)])


def measure(study: Study) -> dict[tuple[str, float], pd.DataFrame]:
    """For each curve and temperature, a row for each sentence."""
    count, samples = SIZES[study.preset]
    run = cache(lambda name: berts.bert(study, name))
    judge = cache(lambda: ppl.Run(ppl.LM(study.args.judge).to(run("BERT").model.device)))

    def log_p(texts: list[str]) -> np.ndarray:
        distinct = sorted(set(texts))
        found = judge().evaluate(distinct).per_document.log_likelihood
        return found.set_axis(distinct)[texts].to_numpy()

    def with_holes() -> pd.DataFrame:
        texts = study.sentences("snli")[2].texts[: 2 * count]
        templates = [each.template for each in run("BERT").impute(texts, masking="b1")]
        table = pd.DataFrame({"text": texts, "template": templates})
        table["masks"] = table.template.str.count(re.escape("[MASK]"))
        table = table[table.masks > 0][:count]
        return table.assign(log_p=log_p(table.text.tolist()))

    def point(name: str, output: str | None, temperature: float) -> pd.DataFrame:
        options = {"samples": samples, "temperature": temperature, "output": output}
        texts = [each.text for each in run(name).impute(given.template.tolist(), **options)]
        groups = [texts[at : at + samples] for at in range(0, len(texts), samples)]
        return given[["masks"]].assign(
            variety=[differing(*each) for each in zip(given.template, groups, strict=True)],
            plausibility=log_p(texts).reshape(-1, samples).mean(1) - given.log_p,
        )

    given = study.once("diversity, sentences", with_holes)
    return {
        (label, temperature): study.once(
            f"diversity, {label} at {temperature}",
            lambda chosen=(name, output, temperature): point(*chosen),
        )
        for label, (name, output, temperatures) in CURVES.items()
        for temperature in temperatures
    }


def summarise(points: dict[tuple[str, float], pd.DataFrame]) -> pd.DataFrame:
    """`lead` is the plausibility above BERT's curve at the same variety, with a paired interval.

    It is NaN past that curve's end.
    """
    arrays = {key: table.to_numpy(dtype=float) for key, table in points.items()}

    def place(key: tuple[str, float], at: np.ndarray) -> np.ndarray:
        masks, *sums = arrays[key][at].sum(0)
        return np.array(sums) / masks

    def lead(key: tuple[str, float], at: np.ndarray) -> float:
        plain = sorted(tuple(place(other, at)) for other in arrays if other[0] == "BERT")
        variety, plausibility = place(key, at)
        return plausibility - np.interp(variety, *zip(*plain, strict=True), right=np.nan)

    rows = []
    for key, array in arrays.items():
        interval = bootstrap(lambda at, key=key: lead(key, at), len(array), 0)
        rows.append((*key, *place(key, np.arange(len(array))), interval))
    return pd.DataFrame(rows, columns=["curve", "temperature", "variety", "plausibility", "lead"])


def plot(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    panel = figure.subplots()
    for (label, curve), style in zip(table.groupby("curve", sort=False), STYLES, strict=True):
        panel.plot(curve.variety, curve.plausibility, label=label, **style)
        for row in curve.itertuples():
            offset = {"xytext": (5, 4) if label == "BERT" else (-12, -13), "color": style["color"]}
            at = (row.variety, row.plausibility)
            panel.annotate(f"{row.temperature:g}", at, textcoords="offset points", **offset)
    panel.axhline(0, color="grey", linewidth=0.8)
    panel.margins(0.07)
    panel.set_xlabel("variety: the chance that two samples differ at a mask")
    panel.set_ylabel("plausibility: nats per mask above the original")
    panel.legend(title="numbers are temperatures")
    return figure


if __name__ == "__main__":
    study = Study(__doc__)
    table = summarise(measure(study))
    print(
        markdown(
            ["", "temperature", "variety", "plausibility", "above BERT at the same variety"],
            (
                [
                    curve,
                    f"{temperature:g}",
                    f"{x:.2f}",
                    f"{y:.2f}",
                    signed(lead) * (curve != "BERT"),
                ]
                for curve, temperature, x, y, lead in table.itertuples(index=False)
            ),
        )
    )
    study.save("diversity", plot(table))
