"""The report, the plots and the diagnostics, on models that are not ours."""

import html
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from analysis import own_models as own
from matplotlib.figure import Figure
from pyro.infer import Trace_ELBO

import ppl_models as ppl
from helpers import stories
from ppl_models import analysis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}
NO_RSAMPLE = (own.discrete, own.discrete_steps, own.binary_steps)
# Why a model's report has no measure of collapse.
REASONS = {
    own.no_latents: "has no latents",
    own.only_enumerated: "sums out all of its latents",
    own.texts_with_a_mixture: "sums out all of its latents",
    own.only_a_corpus_latent: "belong to the whole corpus",
}


def trained(case, **options):
    return ppl.fit(*case, steps=2, **QUIET | options)


def drawn(plot, *given, **options):
    ax = plot(*given, ax=Figure().subplots(), **options)
    ax.figure.draw_without_rendering()
    return ax


def page_of(run, data, folder, **options):
    """Its text, and the descriptions of its pictures."""
    analysis.report(run, data, folder / "a.html", overwrite=True, **QUIET | options)
    page = (folder / "a.html").read_text(encoding="utf-8")
    assert "<b>$" not in page
    text = html.unescape(re.sub("<style.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL))
    assert not re.search(r"\b(nan|inf|None)\b", text)
    return text, re.findall('<img alt="([^"]*)"', page)


@pytest.mark.parametrize("make", own.ALL)
def test_the_report_works_and_each_tool_works_or_refuses(make, tmp_path):
    case = make(12)
    run = trained(case, **{"objective": Trace_ELBO()} if make in NO_RSAMPLE else {})
    text, pictures = page_of(run, case.documents, tmp_path)
    assert "The loss in the stage svi" in pictures
    assert REASONS.get(make, "cost of shuffling") in text
    assert ("The latents of the corpus" in text) == ("corpus" in make.__name__)

    for tool in (analysis.surprise, analysis.topics, analysis.outliers, analysis.components):
        with suppress(ppl.InputError):
            tool(run, case.documents)._repr_html_()
    with suppress(ppl.InputError):
        posterior = run.posterior(case.documents, draws=4)
        for plot in (analysis.plot_map, analysis.plot_path):
            with suppress(ppl.InputError):
                drawn(plot, posterior)


def test_a_model_whose_guide_is_missing_is_reported_and_a_wrong_guide_is_an_error(tmp_path):
    case = own.vector(6)
    text, pictures = page_of(ppl.Run(case.model), case.documents, tmp_path)
    assert 'no guide for the latent "z"' in text and "no history" in text and not pictures
    with pytest.raises(ppl.InputError, match="shape"):
        page_of(ppl.Run(case.model, own.scalar(6).guide), case.documents, tmp_path)


def test_an_imputer_with_no_layer_is_reported(tmp_path):
    corpus = ppl.Corpus(stories(4))
    text, _ = page_of(ppl.Run(ppl.Seq2Seq(corpus, layer="none")), corpus, tmp_path)
    assert "Not measured. This run has no GMVAE layer" in text


def test_the_guide_is_judged_where_there_is_one(tmp_path):
    exact, plain = own.numbered_steps(4), own.no_latents(4)
    assert "little to gain" in page_of(exact.run, exact.documents, tmp_path, guide_documents=2)[0]
    text, _ = page_of(plain.run, plain.documents, tmp_path, guide_documents=2)
    assert re.search(r"Is the guide good\?\s+Not measured. .* has no latents", text)


@pytest.mark.parametrize("make", [own.numbered_steps, own.masked_steps, own.padded_steps])
def test_collapse_counts_the_steps_that_exist(make):
    """Each element's posterior is N(x / 2, 1 / 2), and its prior N(0, 1)."""
    case = make(100)
    steps = [each[0][each[1]] if isinstance(each, tuple) else each for each in case.documents]
    kls = [(x**2 / 4 + 0.5 - 1 + math.log(2)) / 2 for x in steps]
    found = analysis.collapse(case.run, case.documents, **QUIET)
    by_dimension = torch.cat(kls).sum(0) / 100
    assert [*found.levels] == ["z"] and (found.z.active, found.z.dimensions) == (2, 2)
    assert found.z.kl_by_dimension.tolist() == pytest.approx(by_dimension.tolist(), abs=1e-4)
    assert found.rate.value == pytest.approx(by_dimension.sum().item(), abs=0.05)
    # E (x - z)^2 / 2 is 3/8 for an element's own z, and 7/8 for another's.
    assert found.z.shuffle_cost.value == pytest.approx(5 / 2, abs=3 * found.z.shuffle_cost.se)
    assert found.z.shuffle_cost.se < 0.4
    if make is not own.masked_steps:
        fourth = torch.stack([each[3].sum() for each in kls if len(each) == 4])
        assert found.by_position["count"].tolist() == [100, 75, 50, 25]
        assert found.by_position.kl[3] == pytest.approx(fourth.mean().item(), abs=0.07)


def test_surprise_of_numbered_steps():
    case = own.numbered_steps(8)
    kl = (torch.cat(case.documents) ** 2 / 4 - 0.5 + math.log(2)).sum(1) / 2
    found = analysis.surprise(case.run, case.documents).sentences
    assert found.surprise.tolist() == pytest.approx(kl.tolist(), abs=0.25)
    assert np.corrcoef(found.surprise, kl)[0, 1] > 0.9


def test_collapse_decodes_under_the_guides_latent_of_the_corpus():
    def model(self, x):
        centre = pyro.sample("centre", pyro.distributions.Normal(0.0, 1.0))
        with own.documents(x):
            z = pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))
            pyro.sample("x", pyro.distributions.Normal(centre + z, 1.0), obs=x)

    def guide(self, x):
        pyro.sample("centre", self.normal(torch.tensor(30.0), 0.01))
        with own.documents(x):
            pyro.sample("z", self.normal((x - 30) / 2))

    found = analysis.collapse(ppl.Run(own.Model(model), own.Guide(guide)), 30 + torch.randn(100))
    assert [*found.levels] == ["z"]
    assert found.distortion.value == pytest.approx(math.log(2 * math.pi) / 2 + 3 / 8, abs=0.2)


def test_dependence_names_the_models_own_site():
    case = own.two_levels(30)
    found = analysis.dependence(case.run.posterior(case.documents, draws=4))
    assert "level adds" in found.verdict and "z_t" not in repr(found)


def test_bracket_refuses_a_latent_of_the_corpus():
    case = own.corpus_latent(2)
    with pytest.raises(ppl.InputError, match='"centre" is a latent of the whole corpus'):
        analysis.bracket(case.run, case.documents, **QUIET)


@pytest.mark.parametrize(
    "options",
    [
        {"valid_size": 0},
        {"objective": Trace_ELBO()},
        {"optimizer": pyro.optim.SGD({"lr": 0.01})},
        {"steps": 1},
    ],
)
def test_plot_training_draws_what_fit_recorded(options, tmp_path):
    case = own.vector(40)
    run = ppl.fit(*case, **{"steps": 3} | options, **QUIET)
    losses = [each["loss"] for each in run.history if each["split"] == "train"]
    ax = drawn(analysis.plot_training, run)
    assert ax.lines[0].get_ydata().tolist() == losses
    assert ax.get_ylabel() == "negative ELBO, nats a document"
    assert "The loss in the stage svi" in page_of(run, case.documents[:4], tmp_path)[1]


def test_plot_training_draws_a_metric_and_many_sites():
    case = own.vector(40)
    run = trained(case, valid=case.documents[:4], metrics={"size": lambda m, g, x: x.norm(dim=1)})
    sizes = drawn(analysis.plot_training, run, "size").lines[0].get_ydata()
    assert sizes[-1] == pytest.approx(torch.stack(case.documents[:4]).norm(dim=1).mean().item())
    with pytest.raises(ppl.InputError, match=r"It has: .*kl_z"):
        analysis.plot_training(run, "accuracy")
    run.history = [{f"kl_{name}": at for at, name in enumerate("abcdefghi")}]
    ax = drawn(analysis.plot_training, run, "kl")
    assert [line.get_ydata()[0] for line in ax.lines] == [8, 7, 6, 5, 4, 3, 2]
    assert "7 largest" in ax.get_ylabel()


@pytest.mark.parametrize(
    ("history", "steps"),
    [
        ([3.0, 2.0, 1.0], [1, 2, 3]),
        ([{"loss": torch.tensor(each)} for each in (3.0, 2.0, math.inf, 1.0)], [1, 2, 4]),
        ([{"step": 10 * at, "loss": 3 - at, "note": "a", 5: None} for at in range(3)], [0, 10, 20]),
        (
            [
                {"stage": "$\\frac{$", "split": "valid", "step": at, "loss": 3 - at}
                for at in range(3)
            ],
            [0, 1, 2],
        ),
    ],
)
def test_a_history_from_a_script(history, steps, tmp_path):
    case = own.no_latents(4)
    run = ppl.Run(case.model, history=history)
    ax = drawn(analysis.plot_training, run)
    assert ax.lines[0].get_xydata().T.tolist() == [steps, [3, 2, 1]]
    assert ax.get_ylabel() == "loss"
    assert len(page_of(run, case.documents, tmp_path)[1]) == 1


def test_a_history_with_no_loss(tmp_path):
    case = own.no_latents(4)
    run = ppl.Run(case.model, history=[{"elbo": -1.0}, {"elbo": -0.5}])
    assert drawn(analysis.plot_training, run, "elbo").lines[0].get_ydata().tolist() == [-1, -0.5]
    assert "no history with a loss" in page_of(run, case.documents, tmp_path)[0]
    with pytest.raises(ppl.InputError, match="no history"):
        analysis.plot_training(case.run)


PROGRAM = """
import pyro, torch
from pyro.distributions import Normal

class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = torch.nn.Parameter(torch.zeros(3))

    def collate(self, rows):
        return torch.stack(rows)

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            z = pyro.sample("z", Normal(0.0, 1.0))
            pyro.sample("x", Normal(self.loc + z[..., None], 1.0).to_event(1), obs=x)

class Guide(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor(0.25))

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            pyro.sample("z", Normal(self.slope * x.sum(-1), 0.5))
"""


def test_the_command_on_a_users_model_of_vectors(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PROGRAM)
    np.save("x.npy", torch.randn(30, 3).numpy())
    guide = ["--guide", "mine.py:Guide"]
    command("train", "mine.py:Mean", "x.npy", *guide, "--steps", 2, "--out", "run")
    found = command("analyze", "run", "x.npy", "--model", "mine.py:Mean", *guide, "--out", "a.html")
    assert found["documents"] == 30 and "Is it collapsed?" in found["verdicts"]
