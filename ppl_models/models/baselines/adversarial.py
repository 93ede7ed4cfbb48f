"""ARAE's stage. A step is one round: the autoencoder, the critic, the encoder, the generator."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ppl_models.data.corpus import Corpus
from ppl_models.infer.mode import in_mode, note_trained_on
from ppl_models.infer.precision import computing_in
from ppl_models.run.job import TrainingJob
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import FusedAdamW, ParamGroup, learning_rate_factor
from ppl_models.train.stage import Stage, with_metrics
from ppl_models.train.weights import prefixed, under

_CRITIC_STEPS = 5
_PENALTY = 10  # WGAN-GP's weight
_NOISE, _NOISE_DECAY = 0.05, 0.995 ** (1 / 100)  # a step
_GAN_BETAS = (0.5, 0.9)
# Shares of the learning rate. The paper scales the encoder's adversarial gradient, for SGD. Adam
# would undo that.
_SHARES = {"encoder": 0.1, "critic": 0.2, "generator": 0.2}


class AdversarialStage(Stage):
    name = "rounds"

    def __init__(self, job: TrainingJob, loader: Loader) -> None:
        model, config = job.model, job.config
        self.model, self.loader, self.training = model, loader, job.split.training
        self.precision, self.metrics = job.precision, job.choices.metrics
        self.trained = [*model.parameters()]
        both = nn.ModuleDict({"encoder": model.encoder, "decoder": model.decoder})
        groups = dict.fromkeys(both.parameters(), ParamGroup(config.learning_rate))
        self.optimizers = {"autoencoder": FusedAdamW(both, groups, self.precision)}
        for name, share in _SHARES.items():
            part, group = model.get_submodule(name), ParamGroup(share * config.learning_rate, 0.0)
            self.optimizers[name] = FusedAdamW(
                part, dict.fromkeys(part.parameters(), group), betas=_GAN_BETAS
            )

    def begin(self, step: int) -> None:
        """There is nothing to set up."""

    def running(self) -> AbstractContextManager[None]:
        return computing_in(self.precision, self.model)

    def step(self, documents: Corpus, step: int, progress: float) -> dict[str, float]:
        for optimizer in self.optimizers.values():
            optimizer.scale_learning_rates(learning_rate_factor(progress))
        model, batch, size = self.model, self.model.collate(documents), max(len(documents), 2)
        with in_mode(model, training=True):
            loss = -model(batch, _NOISE * _NOISE_DECAY**step).sum()
            self._descend("autoencoder", loss / self.loader.typical_tokens)
            with torch.no_grad():
                others = torch.randint(len(self.training), [_CRITIC_STEPS * size]).tolist()
                codes = model.encode(model.collate([self.training[at] for at in others]))
                drawn = model.draw_codes(len(codes))
            for real, fake in zip(codes.split(size), drawn.split(size), strict=True):
                distance = model.critic(real).mean() - model.critic(fake).mean()
                self._descend("critic", _PENALTY * self._penalty(real, fake) - distance)
            self._descend("encoder", model.critic(model.encode(batch)).mean())
            self._descend("generator", -model.critic(model.draw_codes(size)).mean())
        note_trained_on(model, batch.documents)
        sizes = {"documents": len(batch), "tokens": batch.token_count}
        return {"loss": loss.item() / batch.token_count, "distance": distance.item(), **sizes}

    @torch.no_grad()
    def validate(self, groups: Sequence[Corpus]) -> dict[str, float]:
        """The loss is the reconstruction's, with no noise."""
        batches = [self.model.collate(group) for group in groups]
        with in_mode(self.model, training=False):
            total = -sum(self.model(batch).sum().item() for batch in batches)
            tokens = sum(batch.token_count for batch in batches)
            figures = {
                "loss": total / tokens,
                "documents": sum(map(len, batches)),
                "tokens": tokens,
            }
            sized = [(len(batch), batch) for batch in batches]
            return with_metrics(figures, self.metrics, self.model, None, sized)

    @torch.no_grad()
    def latent_gain(self) -> tuple[float, float]:
        model, batch = (
            self.model,
            self.model.collate([*self.loader.valid, *self.loader.epoch(0)][0]),
        )
        with in_mode(model, training=False):
            drawn = model.likelihood(batch, model.plans(model.draw_codes(len(batch))))
            gain = model(batch) - drawn.log_prob(batch.tokens)
        return gain.mean().item(), batch.token_count / len(batch)

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, optimizer in self.optimizers.items():
            state |= prefixed(name, optimizer.get_state())
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.set_state(under(name, state))

    def _penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        """(|gradient of the critic| - 1)^2, at random points between real and drawn codes."""
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
        (gradient,) = torch.autograd.grad(
            self.model.critic(between).sum(), between, create_graph=True
        )
        return (gradient.norm(dim=-1) - 1).square().mean()

    def _descend(self, name: str, loss: Tensor) -> None:
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"The loss of the {name} is {loss.item()}")
        optimizer = self.optimizers[name]
        (optimizer.loss_scale * loss).backward(inputs=list(optimizer.named.values()))
        optimizer()
