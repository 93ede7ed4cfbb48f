from collections import Counter, namedtuple
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from analysis import own_models as own
from analysis.own_models import Guide, Model, documents
from matplotlib.figure import Figure
from scipy.stats import norm

import ppl_models as ppl
from ppl_models.analysis import bracket, calibration, plot_calibration
from ppl_models.analysis.ranks import Ranks
from ppl_models.infer.arrays import arrays_in, with_arrays
from ppl_models.infer.simulation import simulated

QUIET = {"progress": False}
TOY = ppl.LinearGaussian(2, dense=True)


def distorted(site, width=1.0, shift=(0.0, 0.0)):
    """The exact marginals, with one site's stretched, and shifted by so many deviations."""

    def marginals(batch):
        loc, scale = torch.zeros(2, len(batch), 1 + batch.x.shape[1], 2)
        for at, x in enumerate(batch.documents):
            posterior = TOY.posterior(x)
            loc[at, : 1 + len(x)] = posterior.mean.view(-1, 2)
            scale[at, : 1 + len(x)] = posterior.stddev.view(-1, 2)
        scale, own_rows = (
            scale.where(scale > 0, 1),
            slice(0, 1) if site == "z_t" else slice(1, None),
        )
        loc[:, own_rows] += torch.tensor(shift) * scale[:, own_rows]
        scale[:, own_rows] *= width
        with documents(batch):
            pyro.sample("z_t", dist.Normal(loc[:, 0], scale[:, 0]).to_event(1))
            steps = dist.Normal(loc[:, 1:], scale[:, 1:]).to_event(1)
            pyro.sample("z", ppl.Padded(steps, batch.sentence_mask))

    return ppl.Run(TOY, marginals)


FAULTS = {
    "narrow": ({"width": 0.6}, "too narrow"),
    "wide": ({"width": 1.6}, "too wide"),
    "shifted": ({"shift": (0.6, 0.6)}, "biased"),
    "shifted both ways": ({"shift": (1.0, -1.0)}, "biased"),
}


def test_the_exact_guide_is_fine():
    run = ppl.Run(TOY, ppl.guides.Exact(TOY))
    found = [calibration(run, 60, seed=seed, **QUIET) for seed in range(8)]
    assert sum(each.verdicts == {"z_t": "fine", "z": "fine"} for each in found) >= 7
    for site in ("z_t", "z"):
        coverages = [each.table.coverage[site] for each in found]
        assert np.mean(coverages) == pytest.approx(0.9, abs=0.025)
    assert "every site is fine" in found[0].verdict and "prior" in found[0].verdict


@pytest.mark.parametrize("site", ["z_t", "z"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_at_its_site(fault, site):
    how, verdict = FAULTS[fault]
    run, (other,) = distorted(site, **how), {"z_t", "z"} - {site}
    found = [calibration(run, 100, seed=seed, **QUIET) for seed in range(3)]
    assert [each.verdicts[site] for each in found] == [verdict] * 3
    assert [each.verdicts[other] for each in found].count("fine") >= 2
    assert found[0].verdict.endswith(f"{site} is {verdict}.")
    ends = norm.ppf(0.95) * how.get("width", 1) * np.array([-1, 1]) + how.get("shift", [0])[0]
    coverage = np.mean([each.table.coverage[site] for each in found])
    assert coverage == pytest.approx(np.diff(norm.cdf(ends)).item(), abs=0.05)


def test_the_prior_is_fine_as_the_docs_warn():
    case = own.vector(200)

    def prior(x):
        with documents(x):
            pyro.sample("z", dist.Normal(0 * x, 1.0).to_event(1))

    run = ppl.Run(case.model, prior)
    assert calibration(run, case.documents, **QUIET).verdicts == {"z": "fine"}
    assert ppl.analysis.collapse(run, case.documents[:20], **QUIET).collapsed


def dependent_ranks(seed, count, dim=4, shared=0.8, width=1.0, shift=0.0):
    """Of a Normal guide, where most of the error is common to a document's elements."""
    random, found = np.random.default_rng(seed), []
    for steps in random.integers(1, 9, count):
        errors = random.normal(0, shared**0.5) + random.normal(0, (1 - shared) ** 0.5, (steps, dim))
        found.append(norm.cdf((errors - shift) / width))
    return Ranks.of(found)


def test_verdicts_errors_and_bands_allow_for_dependence_within_a_document():
    found = [dependent_ranks(seed, 60) for seed in range(400)]
    verdicts = Counter(each.judged(1, seed)[0] for seed, each in enumerate(found))
    assert 0.95 * 400 <= verdicts["fine"] < 400
    coverages = np.array([each.coverage for each in found])
    assert coverages[:, 1].mean() == pytest.approx(coverages[:, 0].std(), rel=0.15)
    bins = [each.histogram() for each in found]
    inside = np.mean([each.share.between(each.low, each.high).all() for each in bins])
    assert 0.94 <= inside < 1


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({"shift": 4.0}, "biased"),  # which leaves no rank in the middle either
        ({"dim": 40, "shared": 0.0, "shift": np.eye(40)[7]}, "biased"),
        ({"dim": 40, "shared": 0.0, "shift": np.tile([0.15, -0.15], 20)}, "biased"),
        ({"width": 0.3, "shift": 0.2}, "too narrow"),
        ({"width": 3.0, "shift": 0.3}, "too wide"),
    ],
)
def test_the_largest_fault_gives_the_verdict(fault, verdict):
    assert {dependent_ranks(seed, 150, **fault).judged(2, seed)[0] for seed in range(5)} == {
        verdict
    }


def test_opposite_widths_do_not_cancel():
    ranks = dependent_ranks(0, 150, dim=2, width=np.array([0.5, 2.0]))
    assert abs(ranks.values - 0.5).mean() == pytest.approx(0.25, abs=0.02)
    assert ranks.judged(1, 0)[0] in ("too narrow", "too wide")


@pytest.mark.parametrize("make", own.WITH_AN_EXACT_GUIDE)
def test_a_users_model(make):
    exact, narrow = make(60), make(120, width=0.4)
    found = [calibration(exact.run, exact.documents, seed=seed, **QUIET) for seed in range(3)]
    assert sum({*each.verdicts.values()} == {"fine"} for each in found) >= 2
    assert calibration(narrow.run, narrow.documents, **QUIET).table.verdict.iloc[0] == "too narrow"


def test_families_masks_and_the_corpus_decide_the_rows_and_the_ranks():
    steps = sum(1 + at % 4 for at in range(20))
    for make, sizes in {
        own.numbered_steps: {"z": 2 * steps},
        own.masked_steps: {"z": 2 * steps},
        own.two_levels: {"level": 20, "z": steps},
        own.number_for_each_step: {"level": 20, "z": steps},
        own.missing_values: {"z": 20, "x_unobserved": 7},
        own.corpus_latent: {"z": 40},
        own.enumerated_beside_a_latent: {"z": 20},
    }.items():
        case = make(20)
        found = calibration(case.run, case.documents, **QUIET)
        assert {site: len(each.values) for site, each in found.ranks.items()} == sizes


def test_padding_has_no_rank():
    def collate(items):
        x, backwards, mask, lengths = own.padded([*items, torch.zeros(6, 2)])
        return x[:-1], backwards[:-1], mask[:-1], lengths[:-1]

    case = own.padded_steps(20)
    case.model.collate = collate
    found = calibration(case.run, case.documents, **QUIET)
    assert len(found.ranks["z"].values) == 2 * sum(map(len, case.documents))


def test_a_latent_of_the_corpus_comes_from_the_guide():
    case = own.corpus_latent(300)
    made = list(simulated(case.model, case.guide, case.documents))
    centres = torch.stack([each.corpus["centre"] for each in made])
    x = torch.stack([each.document for each in made])
    assert (centres.mean().item(), centres.std().item()) == pytest.approx((5, 2), abs=0.25)
    assert (x - centres).std().item() == pytest.approx(2**0.5, abs=0.15)


def test_a_models_own_simulate_is_used_under_the_guides_corpus():
    class Simulating(Model):
        def simulate(self, templates):
            for _ in templates:
                centre = pyro.sample("centre", dist.Normal(torch.zeros(2), 1.0).to_event(1))
                z = centre + torch.randn(1, 2)
                made.append(centre)
                yield z + torch.randn(1, 2), {"z": z}

    case, made = own.corpus_latent(100), []
    found = calibration(
        ppl.Run(Simulating(case.model.program), case.guide), case.documents, **QUIET
    )
    assert found.verdicts == {"z": "fine"}
    assert torch.stack(made).mean().item() == pytest.approx(5, abs=0.5)


def test_a_new_document_keeps_its_covariates_and_is_collated_again():
    case = own.covariates(3)
    for old, new in zip(case.documents, simulated(*case), strict=True):
        assert [new.document[k] for k in ("name", "group", "dose")] == [*old.values()][:3]
        assert new.document["y"].dtype == np.float32 and new.document["y"] != old["y"]
    case = own.numbered_steps(4)
    before = [each.clone() for each in case.documents]
    for old, new in zip(before, simulated(*case), strict=True):
        x, backwards, _, _ = new.batch
        assert x.shape == (1, *old.shape) and (x != old).all() and torch.equal(backwards, x.flip(1))
    assert all(map(torch.equal, before, case.documents))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
def test_each_number_goes_to_its_place_in_any_dtype(dtype):
    """The model observes a transpose, with more numbers than these dtypes can count."""
    pattern = (torch.rand(30, 20) < 0.5).float()

    def model(self, x):
        with documents(x):
            pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Poisson(500 * pattern).to_event(2), obs=x.float().mT)

    (made,) = simulated(Model(model), lambda x: None, [torch.zeros(20, 30, dtype=dtype)])
    assert torch.equal(made.document.T > 300, pattern.bool())


def test_parts_of_a_document_keep_their_kinds():
    @dataclass(frozen=True)
    class Item:
        parts: dict
        pair: tuple

    pair = namedtuple("Pair", "number counts")(np.float32(1), [1, 2])
    item = Item({"text": "a", "flag": True, "none": None}, pair)
    assert [None if e is None else e.tolist() for e in arrays_in(item)] == [None, True, 1, [1, 2]]
    new = with_arrays(item, {1: torch.zeros(1), 2: torch.ones(1) / 2, 3: torch.tensor([3.0, 4.0])})
    assert new == Item({"text": "a", "flag": False, "none": None}, (0.5, [3, 4]))
    assert [*map(type, (new.pair.number, new.pair.counts[0]))] == [np.float32, int]


class NoSampler(dist.TorchDistribution):
    arg_constraints: ClassVar = {}
    support = dist.constraints.real

    def log_prob(self, value):
        return -(value**2)


def normal(loc):
    return dist.Normal(loc, 1.0).to_event(1)


CANNOT_BE_DRAWN = {
    "computed from the data": lambda z, x: pyro.sample("x", normal(z + 0 * x), obs=x.sin()),
    "as it is": lambda z, x: pyro.sample("x", normal(z + 0 * x), obs=x - 1),
    "pyro.factor": lambda z, x: pyro.factor("x", -((x - z) ** 2).sum(-1)),
    "no sampler": lambda z, x: pyro.sample("x", NoSampler(x.shape[:1], x.shape[1:]), obs=x),
    "reads observed data": lambda z, x: pyro.sample("x", normal(z + x[:, :-1]), obs=x[:, 1:]),
    "has the shape": lambda z, x: pyro.sample("x", normal(z), obs=x),
}


@pytest.mark.parametrize("cause", CANNOT_BE_DRAWN)
def test_a_model_that_cannot_be_drawn_from_is_told_why(cause):
    def model(self, x):
        with documents(x):
            CANNOT_BE_DRAWN[cause](pyro.sample("z", normal(torch.zeros(1))), x)

    def guide(self, x):
        with documents(x):
            pyro.sample("z", normal(x[:, :1]))

    with pytest.raises(ppl.InputError, match=f'"x".*{cause}.*simulate'):
        calibration(ppl.Run(Model(model), Guide(guide)), list(torch.randn(20, 3)), **QUIET)


def test_a_guides_input_is_never_left_stale_but_bracket_needs_none():
    case = own.texts_with_steps(20)
    with pytest.raises(ppl.InputError, match=r"gives the guide other things.*simulate"):
        calibration(case.run, case.documents, **QUIET)
    assert abs(bracket(case.run, case.documents[:2], **QUIET).width.value) < 0.2


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (own.scalar, {"documents": 50}, "In place of a count"),
        (own.scalar, {"documents": [0.0] * 19}, "20 documents or more"),
        (own.scalar, {"draws": 3}, "draws"),
        (own.no_latents, {}, "no latents"),
        (own.only_enumerated, {}, "sums out"),
        (own.only_a_corpus_latent, {}, "whole corpus"),
    ],
)
def test_refusals(make, options, message):
    case = make(20)
    with pytest.raises(ppl.InputError, match=message):
        calibration(case.run, **{"documents": case.documents} | options, **QUIET)


def test_it_repeats_by_its_seed_and_copies_of_a_template_differ():
    case, state = own.vector(1), torch.get_rng_state()
    one, same, other = (
        calibration(case.run, case.documents * 20, seed=seed, **QUIET).ranks["z"].values
        for seed in (1, 1, 2)
    )
    assert (one == same).all() and (one != other).all() and len({*one}) == 60
    assert torch.equal(state, torch.get_rng_state())


def test_ht_hvae(make_pair):
    model, guide = make_pair(shaken=True)
    with torch.no_grad():  # so that its texts end soon
        model.decoder.lm.head.bias = torch.nn.Parameter(torch.zeros(model.decoder.vocabulary))
        model.decoder.lm.head.bias[model.decoder.tokenizer.end] = 4

    def prior(batch, width=1.0):
        with documents(batch):
            z_t = pyro.sample("z_t", dist.Normal(torch.zeros(model.global_dim), width).to_event(1))
            context = z_t.unsqueeze(-2)
            pyro.sample(
                "z", ppl.MarkovChain(model.transition, model.z_0, context, batch.sentence_mask)
            )

    assert calibration(ppl.Run(model, prior), 60, **QUIET).verdicts == {"z_t": "fine", "z": "fine"}
    narrow = ppl.Run(model, lambda batch: prior(batch, 0.3))
    assert calibration(narrow, 60, **QUIET).verdicts["z_t"] == "too narrow"
    assert [*calibration(ppl.Run(model, guide), ["A cat."] * 20, **QUIET).verdicts] == ["z_t", "z"]
    with pytest.raises(ppl.InputError, match="In place of a count"):
        calibration(ppl.Run(*make_pair(conditional=True)), 20, **QUIET)


def test_a_gmvae_takes_a_count():
    model = ppl.GMVAE(4, components=2, hidden=8)
    found = calibration(ppl.Run(model, ppl.guides.GMVAEGuide(model)), 20, **QUIET)
    assert found.table.documents.to_dict() == {"w": 20, "z": 20}


def test_the_plot_shows_the_worst_site_with_its_band():
    found = calibration(distorted("z", shift=(1.5, -1.5)), 60, **QUIET)
    ax = plot_calibration(found, ax=Figure().subplots())
    band, ranks, worst = (each.get_data() for each in ax.patches)
    assert ax.get_title() == "z: biased" and ranks.values.sum() == pytest.approx(100)
    assert (band.baseline < 10).all() and (band.values > 10).all()
    assert (ranks.values > band.values)[[0, -1]].all()
    assert abs(worst.values[0] - worst.values[-1]) > 30
    first = plot_calibration(found, "z", dimension=0, ax=Figure().subplots()).patches[1].get_data()
    assert first.values[0] > 40 and first.values[-1] < 3  # the guide is too high there
    for wrong in ({"site": "x"}, {"dimension": 2}):
        with pytest.raises(ppl.InputError):
            plot_calibration(found, **wrong)


def test_a_sites_name_stays_text():
    case = own.heavy_tails(20)
    found = calibration(case.run, case.documents, **QUIET)
    plot_calibration(found, ax=Figure().subplots()).figure.draw_without_rendering()
    assert "_&lt;b&gt;" in found._repr_html_() and own.ODD_NAME in repr(found)
