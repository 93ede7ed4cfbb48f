"""Copies of the best validated weights, on the CPU."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ppl_models.train.stage import Stage
from ppl_models.train.weights import prefixed, set_weights, under, weights_of, whole


class BestWeights:
    """Those of the whole training, and those of an earlier stage while it runs."""

    def __init__(self, networks: nn.Module) -> None:
        self.networks = networks
        self.of_training: dict[str, Tensor] = {}
        self.of_stage: dict[str, Tensor] = {}

    def keep_for_training(self) -> None:
        self.of_training = {}  # frees the old copy first
        self.of_training = _copied(weights_of(self.networks))

    def keep_for_stage(self, stage: Stage) -> None:
        """Without the weights that it leaves alone, which may be a whole decoder."""
        trained = set(stage.trained)
        fixed = {name for name, each in self.networks.named_parameters() if each not in trained}
        live = weights_of(self.networks)
        self.of_stage = _copied({name: live[name] for name in live if name not in fixed})

    def restore_for_training(self) -> None:
        set_weights(self.networks, self.of_training)

    def restore_for_stage(self) -> None:
        if self.of_stage:
            set_weights(self.networks, weights_of(self.networks) | self.of_stage)
        self.of_stage = {}

    def tensors(self, best_loads: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For a checkpoint: the weights that load, and the other ones that resuming needs."""
        latest, others = whole(weights_of(self.networks)), prefixed("stage_best", self.of_stage)
        best = self.of_training
        if all(torch.equal(each, latest[name].cpu()) for name, each in best.items()):
            return latest, others
        if best_loads:
            return best, others | prefixed("latest", latest)
        return latest, others | prefixed("best", best)

    def resume(self, others: Mapping[str, Tensor], has_best: bool) -> None:
        """From the second result of `tensors`. The first is in the networks already."""
        self.of_training, self.of_stage = under("best", others), under("stage_best", others)
        if has_best and not self.of_training:
            self.keep_for_training()
        if latest := under("latest", others):
            set_weights(self.networks, latest)


def _copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each.to("cpu", copy=True) for name, each in whole(weights).items()}
