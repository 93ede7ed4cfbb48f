"""The engine knows a model by its trace and by the listed methods, and by nothing else."""

import math

import pyro
import pytest
import torch
from pyro.distributions import Normal
from scipy import stats
from torch import nn

import ppl_models as ppl
from ppl_models import analysis
from ppl_models.infer.structure import structure_of
from ppl_models.protocol import OptionalMethods

QUIET = {"progress": False}
NAMES = [name for name in vars(OptionalMethods) if not name.startswith("_")] + [
    *("options", "settings", "kind", "kl_names", "kl_shares", "code_site", "learned_options"),
    *("has_custom_parts", "completed", "trained_on", "built_with", "conditional", "local_dim"),
    *("scores", "measures", "impute", "make_objective", "example_batch", "source", "config"),
    *("save_description", "checkpointed", "frozen_in", "layer_lists", "needs_the_store"),
]


class Walk(nn.Module):
    """A level for each document, and a random walk around it. Its batch is a plain tuple."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def collate(self, documents):
        x = nn.utils.rnn.pad_sequence(list(documents), batch_first=True)
        return x, torch.arange(x.shape[1]) < torch.tensor([*map(len, documents)])[:, None]

    def forward(self, batch):
        with pyro.plate("documents", len(batch[0])):
            self.walk(*batch)

    def walk(self, x, mask):
        level = pyro.sample("level", Normal(torch.zeros(2), 1.0).to_event(1))
        chain = ppl.MarkovChain(self.step, torch.zeros(2), level.unsqueeze(-2), mask)
        path = pyro.sample("path", chain)
        pyro.sample("seen", Normal(self.gain * path, 1.0).to_event(1).mask(mask).to_event(1), obs=x)

    def step(self, previous, level):
        return Normal(previous / 2 + level, 1.0).to_event(1)

    def exact(self, x):
        """path = A (level + noise), where A has the powers of a half below its diagonal."""
        places = torch.arange(len(x))
        spread = (0.5 ** (places[:, None] - places)).tril()
        covariance = spread @ (1 + torch.eye(len(x))) @ spread.T + torch.eye(len(x))
        return stats.multivariate_normal(cov=covariance).logpdf(x.T).sum()


class Guide(nn.Module):
    def __init__(self, model=None):
        super().__init__()
        self.slopes = nn.Parameter(torch.tensor([0.4, 0.6]))

    def forward(self, batch):
        x, mask = batch
        with pyro.plate("documents", len(x)):
            mean = x.sum(1) / mask.sum(1, keepdim=True)
            pyro.sample("level", Normal(self.slopes[0] * mean, 0.7).to_event(1))
            pyro.sample("path", ppl.Padded(Normal(self.slopes[1] * x, 1.0).to_event(1), mask))


def documents(count):
    return [torch.randn(2 + at % 4, 2) + torch.randn(2) for at in range(count)]


def results(model, data, folder):
    run = ppl.fit(model, Guide(), data, steps=2, rate=3, out=folder, **QUIET)
    ppl.fit(model, run.guide, data, steps=3, out=folder, resume=True, **QUIET)
    run = ppl.load(folder, model=model, guide=Guide)
    scores = run.evaluate(data[:3], particles=2, **QUIET).to_dict()
    return repr(run), scores, run.embed(data[:3]).tolist(), run.posterior(data[:2]).by_sentence


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("value", [0, 0.9, "words", None, nn.Dropout(), lambda *_: 1 / 0], ids=type)
def test_an_ordinary_attribute_of_any_of_these_names_changes_nothing(tmp_path, value):
    data, model = documents(24), Walk()
    for name in NAMES:
        setattr(model, name, value)
    assert results(model, data, tmp_path / "a") == results(Walk(), data, tmp_path / "b")
    assert all(getattr(model, name) is value for name in NAMES)


def test_the_structure_is_read_from_a_trace():
    class Wider(Walk):
        def forward(self, batch):
            pyro.sample("shared", Normal(0.0, 1.0))
            with pyro.plate("documents", len(batch[0])):
                self.walk(*batch)
                pyro.sample(
                    "coin", pyro.distributions.Bernoulli(0.5), infer={"enumerate": "parallel"}
                )
                pyro.deterministic("sum", batch[0].sum((1, 2)), event_dim=0)

    found = structure_of(Wider(), batch := Walk().collate(documents(3)))
    assert {name: site[:2] for name, site in found.sites.items()} == {
        "shared": ("latent", "corpus"),
        "level": ("latent", "document"),
        "path": ("latent", "step"),
        "seen": ("observed", "step"),
        "coin": ("enumerated", "document"),
        "sum": ("derived", "document"),
    }
    assert found.step_mask is batch[1]


def test_smc_is_right_whatever_the_sites_are_called():
    model, data = Walk(), documents(4)
    exact = [model.exact(each) for each in data]
    found = ppl.estimate(model, Guide(), model.collate(data), estimator="smc", particles=8000)
    assert found.log_likelihood.tolist() == pytest.approx(exact, abs=0.3)
    scores = ppl.Run(model, Guide()).evaluate(data, estimator="smc", particles=8000, **QUIET)
    assert scores.per_document.log_likelihood.tolist() == pytest.approx(exact, abs=0.3)


def test_so_are_embed_the_diagnostics_and_the_plots():
    run, data = ppl.Run(Walk(), Guide()), documents(24)
    means = torch.stack([0.4 * each.mean(0) for each in data])
    torch.testing.assert_close(torch.from_numpy(run.embed(data)), means)
    posterior, health = run.posterior(data), analysis.collapse(run, data, **QUIET)
    assert (posterior.by_document, posterior.by_sentence) == (["level"], ["path"])
    assert len(posterior.to_pandas("path")) == sum(map(len, data))
    kl = (means.square() + 0.49 - 1).sum(1).mean() / 2 - 2 * math.log(0.7)
    assert health.levels["level"].kl.value == pytest.approx(kl.item(), rel=1e-4)
    assert health.by_position["count"].tolist() == [24, 24, 18, 12, 6]
    assert analysis.dependence(posterior).documents == 24
    assert len(analysis.surprise(run, data).sentences) == sum(map(len, data))
    plots = [analysis.plot_map(posterior), analysis.plot_path(posterior, 3)]
    plots += [analysis.plot_kl_by_position(health), analysis.plot_kl_by_dimension(health)]
    assert all(each.has_data() for each in plots)
