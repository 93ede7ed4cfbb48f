"""ARAE's stage. A step is one round: the autoencoder, the critic, the encoder, the generator."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ppl_models.data.batch import Batch
from ppl_models.data.corpus import Corpus
from ppl_models.hardware import pick_precision
from ppl_models.infer.mode import in_mode
from ppl_models.models.arae import ARAE
from ppl_models.nets.precision import allow_precision
from ppl_models.train.feed import Feed
from ppl_models.train.optimiser import FusedAdamW, Pace, rate_factor
from ppl_models.train.options import Training
from ppl_models.train.weights import prefixed, under

_CRITIC_STEPS = 5
_PENALTY = 10  # WGAN-GP's weight
_NOISE, _NOISE_DECAY = 0.05, 0.995 ** (1 / 100)  # a step
_GAN_BETAS = (0.5, 0.9)
# Shares of the learning rate. The paper scales the encoder's adversarial gradient, for SGD. Adam
# would undo that.
_SHARES = {"encoder": 0.1, "critic": 0.2, "generator": 0.2}


class AdversarialStage:
    name = "rounds"
    steps: int | None = None

    def __init__(self, model: ARAE, feed: Feed, training: Corpus, options: Training) -> None:
        self.model, self.feed, self.training, self.options = model, feed, training, options
        self.precision = pick_precision(options.precision, model.device)
        self.steps_per_epoch, self.noise = len(feed.epoch(0)), _NOISE
        rate = options.learning_rate
        both = nn.ModuleDict({"encoder": model.encoder, "decoder": model.decoder})
        self.optimisers = {"autoencoder": FusedAdamW([(dict(both.named_parameters()), Pace(rate))])}
        for name, share in _SHARES.items():
            named = dict(model.get_submodule(name).named_parameters())
            self.optimisers[name] = FusedAdamW([(named, Pace(share * rate, 0.0))], _GAN_BETAS)

    def begin(self, step: int) -> None:
        """There is nothing to set up."""

    def batches(self, start: int) -> Iterator[Batch]:
        groups = self.feed.from_step(start, self.steps_per_epoch, self.options.seed)
        return map(self.model.collate, groups)

    def schedule(self, step: int, progress: float) -> None:
        self.noise = _NOISE * _NOISE_DECAY**step
        for optimiser in self.optimisers.values():
            optimiser.scale_rates(rate_factor(progress))

    def step(self, batch: Batch) -> dict[str, float]:
        model, size = self.model, self.options.batch_size
        with in_mode(model, training=True), allow_precision(self.precision):
            loss = -model(batch, self.noise).sum()
            self._descend("autoencoder", loss / self.feed.typical_tokens)
            with torch.no_grad():
                others = torch.randint(len(self.training), [_CRITIC_STEPS * size]).tolist()
                codes = model.encode(model.collate([self.training[at] for at in others]))
                drawn = model.draw_codes(len(codes))
            for real, fake in zip(codes.split(size), drawn.split(size), strict=True):
                distance = model.critic(real).mean() - model.critic(fake).mean()
                self._descend("critic", _PENALTY * self._penalty(real, fake) - distance)
            self._descend("encoder", model.critic(model.encode(batch)).mean())
            self._descend("generator", -model.critic(model.draw_codes(size)).mean())
        sizes = {"documents": len(batch), "tokens": batch.token_count}
        return {"loss": loss.item() / batch.token_count, "distance": distance.item(), **sizes}

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        """The loss is the reconstruction's, with no noise."""
        if not (batches := [self.model.collate(group) for group in self.feed.valid]):
            return None
        with in_mode(self.model, training=False), allow_precision(self.precision):
            total = -sum(self.model(batch).sum().item() for batch in batches)
        tokens = sum(batch.token_count for batch in batches)
        return {"loss": total / tokens, "documents": sum(map(len, batches)), "tokens": tokens}

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, optimiser in self.optimisers.items():
            state |= prefixed(name, optimiser.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(under(name, state))

    def _penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        """(|gradient of the critic| - 1)^2, at random points between real and drawn codes."""
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self.model.critic(between).sum(), between, create_graph=True)
        return (slope.norm(dim=-1) - 1).square().mean()

    def _descend(self, name: str, loss: Tensor) -> None:
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"The loss of the {name} is {loss.item()}")
        optimiser = self.optimisers[name]
        # The whole backward pass is what tells the model which documents it has trained on.
        loss.backward(inputs=list(optimiser.named.values()) if name != "autoencoder" else None)
        optimiser([])
