import itertools
import types

import pytest
import torch

from ppl_models.train import loop as loop_module
from ppl_models.train.best import Standing
from ppl_models.train.config import TrainConfig
from ppl_models.train.loop import Loop


class Counting:
    """Each step takes a second and adds one to the weight. Validation is best at `best`."""

    steps_per_epoch = 4

    def __init__(self, name, network, clock, steps=None, best=1000):
        self.name, self.network, self.clock = name, network, clock
        self.steps, self.best, self.progress = steps, best, []

    def begin(self, step):
        """It has nothing to prepare."""

    def batches(self, start):
        return itertools.count(start)

    def schedule(self, step, progress):
        self.progress.append(progress)

    def step(self, batch):
        self.clock.now += 1
        self.network.bias.data += 1
        return {"loss": 0.0, "tokens": 1, "batch": batch}

    def validate(self):
        return {"loss": abs(self.network.bias.item() - self.best)}


@pytest.fixture
def parts(monkeypatch):
    network, clock = torch.nn.Linear(1, 1), types.SimpleNamespace(now=0.0)
    network.bias.data.zero_()
    monkeypatch.setattr(loop_module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return network, clock


@pytest.mark.parametrize(
    ("budget", "first", "last"),
    [
        ({"steps": 5}, 9, 5),
        ({"steps": 0}, 9, 0),
        ({"epochs": 1.5}, 9, 6),
        ({}, 9, 4),
        ({"minutes": 0.5}, 9, 21),
        ({"minutes": 0.2}, 6, 6),
    ],
)
def test_steps_and_epochs_count_the_last_stage_and_minutes_all(parts, budget, first, last):
    stages = [Counting("first", *parts, steps=9), Counting("last", *parts)]
    loop = Loop(stages, parts[0], TrainConfig(**budget))
    assert loop.run([], lambda: None)
    taken = [(r["stage"], r["batch"]) for r in loop.history if r["split"] == "train"]
    assert taken == [("first", i) for i in range(first)] + [("last", i) for i in range(last)]
    assert stages[1].progress == pytest.approx([i / last for i in range(last)])


@pytest.mark.parametrize(
    ("budget", "wanted"),
    [
        ({"minutes": 100 / 60}, pytest.approx([0, 25, 50, 75, 100], abs=3)),
        ({"steps": 24}, [0, 10, 20, 24]),
        ({"steps": 450}, [0, 100, 200, 300, 400, 450]),
    ],
)
def test_validations_are_spaced_by_the_budget(parts, budget, wanted):
    stage = Counting("only", *parts)
    stage.steps_per_epoch = 7000
    (loop := Loop([stage], parts[0], TrainConfig(**budget))).run([], lambda: None)
    assert [r["step"] for r in loop.history if r["split"] == "valid"] == wanted


def test_the_best_validated_weights_are_left_in_place(parts):
    options = TrainConfig(steps=9, valid_every=2, save_every=4)
    loop, saved = Loop([Counting("only", *parts, best=6)], parts[0], options), []
    loop.run([], lambda: saved.append((loop.position.steps, loop.best.chosen()["bias"].item())))
    assert [r["step"] for r in loop.history if r["split"] == "valid"] == [0, 2, 4, 6, 8, 9]
    assert saved == [(4, 4), (8, 6), (9, 6)]
    assert parts[0].bias.item() == 6


@pytest.mark.parametrize("same_model", [True, False])
def test_a_score_from_before_a_layer_was_added_is_no_sign_of_divergence(same_model):
    standing = Standing({"loss": 1.0}, start=4.0, trained=3.0, given_may_win=same_model)
    assert standing.went_wrong == same_model
