"""`fit` stands on Pyro's SVI, and takes the user's optimiser, objective, patience and metrics."""

import copy
import pickle
import signal
import warnings
from contextlib import AbstractContextManager
from unittest import mock

import pyro
import pytest
import torch
from pyro import optim
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl
from helpers import same_weights, snapshot, stories
from ppl_models.infer import importance
from ppl_models.train import logs
from ppl_models.train.weights import joined

QUICK = {"progress": False, "device": "cpu"}
DATA = (3 + torch.randn(60, generator=torch.Generator().manual_seed(0))).tolist()
pytestmark = pytest.mark.filterwarnings("ignore:(Training|The KL on)")


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def collate(self, documents):
        return torch.tensor(documents)

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            h = pyro.sample("h", Normal(0.0, 1.0))
            pyro.sample("x", Normal(h + self.shift, 1.0), obs=x)


class Guide(nn.Module):
    def __init__(self, model=None):
        super().__init__()
        self.line = nn.Parameter(torch.tensor([0.2, 0.0, 0.0]))

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            pyro.sample("h", Normal(self.line[0] * x + self.line[1], self.line[2].exp()))


class Mean(Shifted):
    def forward(self, x):
        with pyro.plate("documents", len(x)):
            pyro.sample("x", Normal(self.shift, 1.0), obs=x)


def error(model, guide, x):
    return (x - model.shift).abs()


def stop_at(step, stage):
    wanted = {"stage": stage, "step": step, "split": "train"}
    return lambda record: wanted.items() <= record.items() and signal.raise_signal(signal.SIGINT)


def weights(run):
    return snapshot(joined(run.model, run.guide))


def scheduled(kind, **options):
    return kind({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, **options})


def test_each_step_is_one_of_pyros_svi_on_a_mean_field_elbo():
    with mock.patch.object(
        pyro.infer.SVI, "step", autospec=True, side_effect=pyro.infer.SVI.step
    ) as step:
        ppl.fit(Shifted(), Guide(), DATA, steps=7, **QUICK)
    assert step.call_count == 7
    assert isinstance(step.call_args.args[0].optim, optim.PyroOptim)
    assert isinstance(ppl.ELBO(), pyro.infer.TraceMeanField_ELBO)


def test_importance_sampling_takes_its_traces_from_pyro():
    pyros = pyro.infer.importance.vectorized_importance_weights
    with mock.patch.object(importance, "vectorized_importance_weights", wraps=pyros) as sampler:
        found = ppl.estimate(Shifted(), Guide(), torch.tensor([1.0, -2.0]), particles=4000)
    assert sum(call.kwargs["num_samples"] for call in sampler.call_args_list) == 4000
    exact = Normal(0.0, 2**0.5).log_prob(torch.tensor([1.0, -2.0]))
    assert found.log_likelihood.tolist() == pytest.approx(exact.tolist(), abs=0.05)


@pytest.mark.parametrize(
    "make", [lambda: optim.SGD({"lr": 2e-3}), lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.9})]
)
def test_an_optimiser_does_what_it_does_under_stock_svi(make):
    stock = Mean()
    svi = pyro.infer.SVI(stock, lambda x: None, make(), ppl.ELBO())
    for _ in range(5):
        svi.step(torch.tensor(DATA))
    settings = {"steps": 5, "batch_size": len(DATA), "valid_size": 0, **QUICK}
    run = ppl.fit(Mean(), None, DATA, optimizer=make(), **settings)
    assert run.model.shift.item() == pytest.approx(stock.shift.item(), rel=1e-5)
    assert run.model.shift > 0.3


def test_an_optimiser_sees_the_weights_names_and_a_schedule_steps():
    by_name = optim.Adam(lambda name: {"lr": 0.1 if name == "model.shift" else 0.0})
    run = ppl.fit(Shifted(), Guide(), DATA, optimizer=by_name, steps=3, valid_size=0, **QUICK)
    assert run.model.shift > 0.2 and torch.equal(run.guide.line, Guide().line)
    halving = scheduled(optim.ExponentialLR, gamma=0.5)
    ppl.fit(Shifted(), Guide(), DATA, optimizer=halving, steps=3, **QUICK)
    assert {each.get_last_lr()[0] for each in halving.optim_objs.values()} == {0.1 / 8}


def test_an_optimiser_trains_a_weight_that_is_not_contiguous():
    class Turned(Mean):
        def forward(self, x):
            with pyro.plate("documents", len(x)):
                pyro.sample("x", Normal(self.shift.sum(), 1.0), obs=x)

    (model := Turned()).shift = nn.Parameter(torch.zeros(2, 3).T)
    ppl.fit(model, None, DATA, optimizer=optim.Adam({"lr": 0.1}), steps=2, **QUICK)
    assert (model.shift > 0.15).all()


CHOICES = {
    "ClippedAdam": lambda: {"optimizer": optim.ClippedAdam({"lr": 0.1, "lrd": 0.9})},
    "momentum": lambda: {"optimizer": optim.SGD({"lr": 1e-3, "momentum": 0.9})},
    "AdagradRMSProp": lambda: {"optimizer": optim.AdagradRMSProp({"eta": 0.1})},
    "milestones": lambda: {"optimizer": scheduled(optim.MultiStepLR, milestones=[3, 9])},
    "a function": lambda: {"optimizer": scheduled(optim.LambdaLR, lr_lambda=lambda n: 1 / (1 + n))},
    "a plateau": lambda: {
        "optimizer": scheduled(optim.ReduceLROnPlateau, patience=0, threshold=0.5)
    },
    "a rate": lambda: {"objective": ppl.ELBO(rate=0.5)},
    "a rate, in parts": lambda: {"objective": ppl.ELBO(rate=0.5), "micro_batch_size": 5},
    "a schedule of beta": lambda: {"objective": ppl.ELBO(ppl.LinearSchedule(10))},
    "metrics": lambda: {"metrics": {"error": error}},
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_choice_resumes_exactly(tmp_path, name):
    def fit(**options):
        return ppl.fit(Shifted(), Guide(), DATA, **CHOICES[name](), **options, **QUICK)

    settings = {"steps": 14, "valid_every": 2}
    whole = fit(**settings)
    fit(out=tmp_path, callbacks=[stop_at(5, "svi")], **settings)
    fit(out=tmp_path, resume=True, callbacks=[stop_at(8, "svi")])
    resumed = fit(out=tmp_path, resume=True)
    assert same_weights(weights(resumed), weights(whole))
    assert [r | {"seconds": 0} for r in resumed.history] == [
        r | {"seconds": 0} for r in whole.history
    ]


@pytest.mark.parametrize("stage", ["topics", "decoder"])
def test_an_optimiser_and_a_rate_resume_exactly_across_stages(make_pair, tmp_path, stage):
    def fit(**options):
        own = {"optimizer": optim.Adam({"lr": 1e-3}), "objective": ppl.ELBO(rate=3)}
        return ppl.fit(*make_pair(), stories(40), **own, **options, **QUICK)

    whole = fit(steps=4, topic_steps=25)
    fit(
        steps=4,
        topic_steps=25,
        out=tmp_path,
        callbacks=[stop_at(22 if stage == "topics" else 2, stage)],
    )
    assert same_weights(weights(fit(out=tmp_path, resume=True)), weights(whole))


def test_patience_stops_at_the_same_step_after_a_resume(tmp_path):
    def fit(**options):
        return ppl.fit(Mean(), None, DATA, valid=[0.5], **options, **QUICK)

    settings = {"steps": 500, "valid_every": 5, "patience": 3, "learning_rate": 0.1}
    whole = fit(**settings)
    validations = [record for record in whole.history if record["split"] == "valid"]
    assert [record["best"] for record in validations[-4:]] == [True, False, False, False]
    assert whole.model.shift.item() == pytest.approx(0.5, abs=0.2)
    fit(out=tmp_path, callbacks=[stop_at(validations[-1]["step"] - 7, "svi")], **settings)
    assert len(fit(out=tmp_path, resume=True).history) == len(whole.history) < 100


def test_a_metric_is_the_mean_over_the_validation_documents():
    valid, settings = [1.0, 2.0, 6.0], {"steps": 2, "batch_size": 2, "micro_batch_size": 1}
    run = ppl.fit(
        Shifted(), Guide(), DATA, valid=valid, metrics={"error": error}, **settings, **QUICK
    )
    assert run.history[0]["error"] == 3
    assert run.history[-1]["error"] == pytest.approx(3 - run.model.shift.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": torch.optim.Adam}, "one of Pyro's"),
        ({"optimizer": optim.Adam({}), "learning_rate": 0.1}, "its own learning rates"),
        ({"metrics": [error]}, "dict of functions"),
        ({"metrics": {"loss": error}}, "use the name loss"),
        ({"metrics": {"mean": lambda *_: torch.ones(())}}, "one value for each document"),
        ({"patience": 0}, "patience cannot be 0"),
        ({"patience": 2, "valid_size": 0}, "patience needs validation"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(ppl.InputError, match=message):
        ppl.fit(Shifted(), Guide(), DATA, steps=1, **options, **QUICK)


def test_resuming_needs_the_optimiser_again(tmp_path):
    ppl.fit(Shifted(), Guide(), DATA, steps=1, optimizer=optim.Adam({}), out=tmp_path, **QUICK)
    with pytest.raises(ppl.InputError, match="optimizer of your own was Adam, and is now None"):
        ppl.fit(Shifted(), Guide(), DATA, steps=2, out=tmp_path, resume=True, **QUICK)


def test_a_callback_may_be_a_context_and_may_use_the_pair(make_pair):
    class Watching(AbstractContextManager):
        def __call__(self, record):
            seen.append(run.evaluate(["A dog."], estimator="is", particles=2, progress=False).elbo)
            copies.append(copy.deepcopy(run.model).eval())
            run.model.eval()

        def __exit__(self, *_):
            seen.append("end")

    seen, copies, run = [], [], ppl.Run(*make_pair(dropout=0.2))
    settings = {"steps": 2, "topic_steps": 2, "valid_size": 0, "precision": "bfloat16", **QUICK}
    ppl.fit(run.model, run.guide, stories(9), callbacks=[Watching()], **settings)
    assert same_weights(
        weights(run), weights(ppl.fit(*make_pair(dropout=0.2), stories(9), **settings))
    )
    assert seen[-2:] == [run.evaluate(["A dog."], estimator="is", particles=2).elbo, "end"]


def test_nothing_is_left_on_the_users_objects(tmp_path):
    model, guide = Shifted(), Guide()
    before = [{*vars(each)} for each in (model, guide, model.shift)]
    ppl.fit(model, guide, DATA, steps=2, out=tmp_path, **QUICK).evaluate(DATA[:2], progress=False)
    ppl.load(tmp_path, model=model, guide=guide)
    assert [{*vars(each)} for each in (model, guide, model.shift)] == before
    assert pickle.loads(pickle.dumps(model)).shift == model.shift


def test_a_warning_points_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppl.fit(Mean(), None, DATA, valid=[-5.0], steps=3, **QUICK)
    assert [each.filename for each in caught] == [__file__]


def test_the_time_left_follows_the_steps_and_not_what_came_before(monkeypatch):
    now, bar = [1000.0], logs.TrainingBar("svi")
    monkeypatch.setattr(logs, "time", mock.Mock(monotonic=lambda: now[0]))
    shown = []
    for step in range(1, 6):
        now[0] += 2
        sizes = {"tokens": 1, "documents": 1, "seconds": 2, "progress": step / 100}
        bar({"stage": "svi", "split": "train", "step": step, "loss": 1.0, **sizes})
        shown.append(bar.bar.desc.split()[0])
    assert shown == ["<?", "<?", "<?", "<03:12", "<03:10"]


def test_the_batch_size_follows_the_texts_lengths(make_pair):
    sizes = []
    for texts in (["A dog."] * 200, stories(200)):
        texts = [f"{text} {at}" for at, text in enumerate(texts)]
        runs = [ppl.fit(*make_pair(kind), texts, steps=1, **QUICK) for kind in (ppl.LM, ppl.HTHVAE)]
        (size,) = {run.history[-2]["documents"] for run in runs}
        sizes.append(size)
    assert sizes[0] > sizes[1] > 4
