"""The loop, on stages that only count, and with a clock that only they move."""

import types
from contextlib import nullcontext

import pytest
import torch

from ppl_models.train import budget, loop
from ppl_models.train.config import TrainConfig
from ppl_models.train.loader import Loader
from ppl_models.train.review import validation_passed
from ppl_models.train.stage import Stage


class Counting(Stage):
    """Each step takes a second and adds one to the weight. Validation is best at `best`."""

    def __init__(self, name, network, clock, steps=None, best=1000, epoch=4, valid=1, warmup=0):
        self.name, self.network, self.clock, self.trained = name, network, clock, [network.bias]
        self.steps, self.best, self.warmup, self.progress = steps, best, warmup, []
        self.loader = Loader(lambda _: range(epoch), range(valid), 1, None)
        self.seconds_a_batch = 0

    def running(self):
        return nullcontext()

    def begin(self, step):
        self.began_with = self.network.bias.item()

    def step(self, documents, step, progress):
        self.clock.now += 1
        self.network.bias.data += 1
        self.progress.append(progress)
        return {"loss": 0.0, "tokens": 1, "batch": documents}

    def validate(self, groups):
        self.clock.now += self.seconds_a_batch * len(groups)
        return {"loss": abs(self.network.bias.item() - self.best), "documents": len(groups)}

    @property
    def warmth(self):
        return 0.5 if len(self.progress) <= self.warmup else 1

    def latent_gain(self):
        return None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert not state


@pytest.fixture
def parts(monkeypatch):
    network, clock = torch.nn.Linear(1, 1), types.SimpleNamespace(now=0.0)
    network.bias.data.zero_()
    for module in (loop, budget):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return network, clock


def trained(stages, save=lambda _: None, began=0.0, given_may_win=True, **settings):
    found = loop.Loop(stages, stages[0].network, TrainConfig(**settings), began, given_may_win)
    found.run(lambda: save(found))
    assert found.finished
    return found


def steps(found, split):
    return [record["step"] for record in found.history if record["split"] == split]


@pytest.mark.parametrize(
    ("settings", "first", "last"),
    [
        ({"steps": 5}, 9, 5),
        ({"steps": 0}, 9, 0),
        ({"epochs": 1.5}, 9, 6),
        ({}, 9, 4),
        ({"minutes": 0.5}, 9, 21),
        ({"minutes": 0.2}, 6, 6),
    ],
)
def test_steps_and_epochs_count_the_last_stage_and_minutes_all(parts, settings, first, last):
    stages = [Counting("first", *parts, steps=9), Counting("last", *parts)]
    taken = [(r["stage"], r["batch"]) for r in trained(stages, **settings).history if "batch" in r]
    wanted = [("first", at % 4) for at in range(first)] + [("last", at % 4) for at in range(last)]
    assert taken == wanted
    assert stages[1].progress == pytest.approx([i / last for i in range(last)])


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"minutes": 100 / 60}, pytest.approx([0, 25, 50, 75, 100], abs=3)),
        ({"steps": 24}, [0, 10, 20, 24]),
        ({"steps": 450}, [0, 100, 200, 300, 400, 450]),
    ],
)
def test_validations_are_spaced_by_the_budget(parts, settings, wanted):
    assert steps(trained([Counting("only", *parts, epoch=7000)], **settings), "valid") == wanted


def test_the_best_validated_weights_are_saved_and_left_in_place(parts):
    saved = []

    def save(found):
        saved.append((found.state.step, found.tensors()[0]["bias"].item()))

    found = trained([Counting("only", *parts, best=6)], save, steps=9, valid_every=2, save_every=4)
    assert steps(found, "valid") == [0, 2, 4, 6, 8, 9]
    assert saved == [(4, 4), (8, 6), (9, 6)]
    assert parts[0].bias.item() == 6


def test_patience_ends_the_last_stage(parts):
    found = trained([Counting("only", *parts, best=6)], steps=1000, valid_every=2, patience=3)
    assert (found.state.step, parts[0].bias.item()) == (12, 6)


@pytest.mark.parametrize(
    ("most", "best", "warmup", "taken"),
    [
        (10**6, 40, 0, 240),
        (200, 40, 0, 100),
        (200, 0, 0, 60),
        (200, 0, 100, 160),
        (200, 200, 0, 200),
    ],
)
def test_an_earlier_stage_ends_when_it_stops_gaining_and_keeps_its_best(
    parts, most, best, warmup, taken
):
    first = Counting("first", *parts, steps=most, best=best, warmup=warmup)
    trained([first, last := Counting("last", *parts)], steps=1, given_may_win=False)
    assert (len(first.progress), last.began_with) == (taken, best)


def test_a_model_that_had_trained_does_not_wait_for_the_warm_up(parts):
    first = Counting("first", *parts, steps=200, best=0, warmup=100)
    trained([first, Counting("last", *parts)], steps=1)
    assert len(first.progress) == 60


@pytest.mark.parametrize("seconds_a_batch", [0.01, 1, 10])
def test_minutes_cover_setting_up_and_slow_validations_and_saves(parts, seconds_a_batch):
    clock = parts[1]
    stages = [Counting(name, *parts, steps=10**4, best=10**4, valid=16) for name in "ab"]
    stages[1].seconds_a_batch = seconds_a_batch

    def save(_):
        clock.now += 8

    found = trained(stages, save, began=-60.0, minutes=8)
    assert 60 + clock.now == pytest.approx(480, rel=0.06)
    sizes = {r["documents"] for r in found.history if (r["stage"], r["split"]) == ("b", "valid")}
    assert sizes == {min(16, int(0.03 * 480 / seconds_a_batch))}


@pytest.mark.parametrize("same_model", [True, False])
def test_a_score_from_before_a_layer_was_added_is_no_sign_of_divergence(parts, same_model):
    first, last = Counting("first", *parts, steps=9), Counting("last", *parts, best=0)
    last.step = lambda *_: {"loss": 0.0}
    found = trained([first, last], steps=1, given_may_win=same_model)
    assert validation_passed(found) != same_model
