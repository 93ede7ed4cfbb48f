"""A NaN or an infinity turns no guard off."""

import math
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, blobs, stories
from ppl_models.data.document import Document
from ppl_models.data.finite import first_not_finite
from ppl_models.guides import GMVAEGuide, MeanField
from ppl_models.train.review import risen_losses
from ppl_models.train.state import score_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}
NUMBERS = np.linspace(-1, 1, 40).tolist()
Pair = namedtuple("Pair", "name x")


@dataclass(slots=True)
class Reading:
    x: float


# How a number becomes a document, and how a model gets it back.
KINDS = {
    "float": (float, float),
    "numpy": (np.float32, float),
    "tensor": (lambda x: torch.tensor([0, x], dtype=torch.bfloat16), lambda d: float(d[1])),
    "array": (lambda x: np.array([[0, x]]), lambda d: d[0, 1]),
    "tuple": (lambda x: Pair("a", [1, x]), lambda d: d.x[1]),
    "dict": (lambda x: {"x": x, "unread": math.nan}, lambda d: d["x"]),
    "dataclass": (Reading, lambda d: d.x),
    "object": (lambda x: SimpleNamespace(x=x), lambda d: d.x),
    "series": (lambda x: pd.Series({"name": "a", "x": x}), lambda d: d["x"]),
}


class Shifted(nn.Module):
    def __init__(self, read=float):
        super().__init__()
        self.read, self.loc = read, nn.Parameter(torch.zeros(()))

    def collate(self, documents):
        return torch.tensor([self.read(each) for each in documents], dtype=torch.float32)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            z = pyro.sample("z", Normal(self.loc, 1.0))
            pyro.sample("x", Normal(z, 1.0), obs=batch)


class Halfway(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("z", Normal(batch / 2 + self.shift, 0.7))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def uses(model, guide, good):
    run = ppl.Run(model, guide)
    return [
        lambda bad: ppl.fit(model, guide, bad, steps=2, **QUIET),
        lambda bad: ppl.fit(model, guide, good, valid=bad, steps=2, **QUIET),
        lambda bad: run.evaluate(bad, particles=2, **QUIET),
        lambda bad: run.posterior(bad, **QUIET),
        lambda bad: ppl.compare(model, {"one": guide}, bad, particles=2, **QUIET),
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_every_tool_names_the_document(kind, value):
    make, read = KINDS[kind]
    good, model = [*map(make, NUMBERS)], Shifted(read)
    for use in [*uses(model, Halfway(), good), ppl.Run(model, Halfway()).embed]:
        with pytest.raises(ppl.InputError, match=f"row 17 holds {value}") as caught:
            use([*good[:17], make(value), *good[17:]])
        assert "learning rate" not in str(caught.value)


def test_a_number_too_large_for_the_models_precision_is_named():
    with pytest.raises(ppl.InputError, match=r"row 1 holds 1e\+300"):
        ppl.Run(Shifted(), Halfway()).evaluate([0.0, 1e300])


@given(st.data())
def test_it_is_found_at_any_depth(data):
    value = data.draw(st.sampled_from([0.5, math.nan, math.inf]))
    wrappers = [
        make for name, (make, _) in KINDS.items() if name in ("tuple", "dataclass", "object")
    ]
    item = data.draw(st.sampled_from([float, np.float16, torch.tensor, lambda x: np.full(3, x)]))(
        value
    )
    for wrap in data.draw(
        st.lists(st.sampled_from([*wrappers, lambda x: {"k": (1, "a", x)}]), max_size=5)
    ):
        item = wrap(item)
    assert (first_not_finite(item) is None) == math.isfinite(value)


def test_its_place_is_given():
    item = {"name": "a", "parts": [Reading(torch.tensor([[0, 1], [math.inf, 2]]))]}
    item["itself"] = item
    assert first_not_finite(item) == "inf at ['parts'][0].x[1, 0]"
    item["parts"] = [torch.eye(2).to_sparse(), torch.arange(3), 10**400]
    assert first_not_finite(item) is None


def test_a_missing_value_that_collate_replaces_is_no_error():
    model = Shifted(lambda x: 0.0 if math.isnan(x) else x)
    run = ppl.fit(model, Halfway(), [math.nan, *NUMBERS], valid=[math.nan], steps=2, **QUIET)
    assert all(math.isfinite(record["loss"]) for record in run.history)


def test_vectors_name_the_row(tmp_path):
    good, model = blobs(60)[0], ppl.GMVAE(8, hidden=8, components=2)
    (bad := good.clone())[41, 5] = math.nan
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = bad.numpy()
    for data in (bad, ppl.Vectors.read(tmp_path / "x.h5")):
        for use in uses(model, GMVAEGuide(model), good):
            with pytest.raises(ppl.InputError, match=r"Row 41 .* in column 5"):
                use(data)
    with pytest.raises(ppl.InputError, match="In the validation data: Row 41 of the vectors"):
        ppl.fit(model, GMVAEGuide(model), good, valid=bad)
    with pytest.raises(ppl.InputError, match="Row 41 of the conditions"):
        ppl.Vectors(good, bad).rows()


def test_the_linear_gaussian_model_names_the_document():
    good, bad = (model := ppl.LinearGaussian()).sample(5), model.sample(5, seed=1)
    bad[3][1, 0] = math.inf
    for use in uses(model, MeanField(model), good):
        with pytest.raises(ppl.InputError, match=r"row 3 holds inf at \[1, 0\]"):
            use(bad)


class ByYear(nn.Module):
    def forward(self, batch):
        years = torch.tensor([float(each.fields["year"]) for each in batch.documents])
        return Normal(years[:, None].expand(-1, 3), 1.0).to_event(1)


def with_years(years):
    rows = enumerate(zip(stories(len(years)), years, strict=True))
    return ppl.Corpus(
        [Document(text, None, {"unread": math.nan, "year": y}, at) for at, (text, y) in rows]
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, "NaN", None])
def test_a_field_is_refused_only_if_the_model_reads_it(decoder, value):
    model = ppl.HTHVAE(decoder, global_prior=ByYear(), **SMALL)
    good, bad = with_years([0.1, 0.2, 0.3]), with_years([0.1, 0.2, value])
    guide = MeanField(model, **SMALL_GUIDE)
    for use in uses(model, guide, good):
        with pytest.raises(ppl.InputError, match=r'row 2 holds .* in its field "year"'):
            use(bad)
    assert len(ppl.Run(model, guide).posterior(good)["z_t"].mean) == 3


def test_an_empty_covariate_is_still_a_missing_one(decoder):
    model = ppl.HTHVAE(decoder, covariates=["year"], **SMALL)
    train, valid = with_years([1, 2, 3, 4]), with_years([math.nan, None])
    guide = MeanField(model, **SMALL_GUIDE)
    run = ppl.fit(model, guide, train, valid=valid, steps=1, topic_steps=1, **QUIET)
    assert math.isfinite(run.evaluate(valid, estimator="is", particles=2, **QUIET).elbo)


@pytest.fixture
def good_run(tmp_path):
    ppl.fit(Shifted(), Halfway(), NUMBERS, steps=3, out=tmp_path, **QUIET)
    before = files(tmp_path)
    yield {"out": tmp_path, "overwrite": True, "steps": 4, "save_every": 1, **QUIET}
    assert files(tmp_path) == before


@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_bad_validation_data_lets_no_diverged_run_replace_a_good_one(good_run, value):
    with pytest.raises(ppl.InputError, match="document in row 1 "):
        ppl.fit(Shifted(), Halfway(), NUMBERS, valid=[0.0, value], learning_rate=1e4, **good_run)


class BrokenInValidation(Shifted):
    """Once it has trained, whatever the data."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("x", Normal(pyro.sample("z", Normal(self.loc, 1.0)), 1.0), obs=batch)
            is_broken = not self.training and self.loc.item() != 0
            pyro.factor("more", torch.full_like(batch, self.factor if is_broken else 0.0))


@pytest.mark.parametrize("factor", [math.nan, math.inf, -math.inf])
def test_nor_does_a_validation_that_is_not_finite_for_another_reason(good_run, factor):
    with pytest.raises(FloatingPointError, match="has been kept"):
        ppl.fit(BrokenInValidation(factor), Halfway(), NUMBERS, valid_every=1, **good_run)


def test_such_a_validation_is_reported_and_never_wins():
    with pytest.warns(UserWarning, match="not finite in 1 of 2 validations, first at step 3"):
        run = ppl.fit(BrokenInValidation(math.inf), Halfway(), NUMBERS, steps=3, **QUIET)
    assert run.model.loc.item() == 0


def test_weights_with_nan_do_not_replace_a_run(good_run):
    run = ppl.Run(Shifted(), Halfway())
    run.guide.shift.data.fill_(math.nan)
    with pytest.raises(FloatingPointError, match=r"guide\.shift holds NaN"):
        run.save(good_run["out"], overwrite=True)


def test_a_first_step_that_fails_does_not_blame_the_learning_rate():
    with pytest.raises(FloatingPointError, match=r"in the data or the model\.$"):
        ppl.fit(Shifted(), Halfway(), [1e30], steps=1, skip_check=True, **QUIET)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_no_comparison_lets_it_pass(value):
    assert score_of({"loss": value}) == score_of({"loss": 1.0, "score": value}) == math.inf
    history = [{"split": "train", "stage": "own", "loss": each} for each in (value, 1.0, 1.0)]
    assert list(risen_losses(history)) == ["In the stage own the loss was not always finite."]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_no_setting_takes_it(value):
    for name in ("epochs", "minutes", "learning_rate", "beta", "kl_warmup", "rate", "steps"):
        with pytest.raises(ppl.InputError, match=f"{name} cannot be {value}"):
            ppl.fit(Shifted(), Halfway(), NUMBERS, **{name: value})

    class Staged(Shifted):
        def training_plan(self, job):
            return job.plan([job.stage("a", **self.own), job.stage("b")])

    model = Staged()
    for own in ({"steps": value}, {"param_groups": {model.loc: ppl.ParamGroup(value)}}):
        model.own = own
        with pytest.raises(ppl.InputError, match=str(value)):
            ppl.fit(model, Halfway(), NUMBERS, steps=1, **QUIET)
