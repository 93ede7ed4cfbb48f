"""Models as users write them. Most guides are exact until their `width` or `shift` moves."""

import math
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import ppl_models as ppl

HALF = math.sqrt(0.5)  # the posterior's scale for z ~ N(0, 1) and x ~ N(z, 1). Its mean is x / 2
ODD_NAME = "_<b>$\\frac{$"


class Model(nn.Module):
    def __init__(self, program, collate=default_collate):
        super().__init__()
        self.program, self.collate = program, collate
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        self.program(self, batch)


class Guide(nn.Module):
    def __init__(self, program, width=1.0, shift=0.0):
        super().__init__()
        self.program = program
        self.width, self.shift = (nn.Parameter(torch.tensor(each)) for each in (width, shift))

    def forward(self, batch):
        self.program(self, batch)

    def normal(self, loc, scale=HALF):
        return dist.Normal(loc + self.shift * scale, self.width * scale)


class Case(NamedTuple):
    model: Any
    guide: Any
    documents: list

    @property
    def run(self):
        return ppl.Run(self.model, self.guide)


def documents(batch):
    return pyro.plate("documents", len(batch))


def sequences(n, *dim):
    return [torch.randn(1 + at % 4, *dim) for at in range(n)]


def padded(items):
    """With a reversed copy, which is all that the guides read."""
    lengths = torch.tensor([*map(len, items)])
    x, backwards = (pad_sequence(e, batch_first=True) for e in (items, [i.flip(0) for i in items]))
    return x, backwards, torch.arange(x.shape[1]) < lengths[:, None], lengths


def scalar(n, **fault):
    def model(self, x):
        with documents(x):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0), obs=x)

    def guide(self, x):
        with documents(x):
            pyro.sample("z", self.normal(x / 2))

    collate = torch.tensor
    return Case(Model(model, collate), Guide(guide, **fault), torch.randn(n).tolist())


def vector(n, dim=3, **fault):
    def model(self, x):
        with documents(x):
            z = pyro.sample("z", dist.Normal(torch.zeros(dim), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0).to_event(1), obs=x)

    def guide(self, x):
        with documents(x):
            pyro.sample("z", self.normal(x / 2).to_event(1))

    return Case(Model(model), Guide(guide, **fault), list(torch.randn(n, dim)))


def one_dimension(n, **fault):
    return vector(n, dim=1, **fault)


def reparameterised(n, **fault):
    def model(self, x):
        with documents(x), poutine.reparam(config={"z": LocScaleReparam(centered=0.0)}):
            z = pyro.sample("z", dist.Normal(3.0, 1.0))
            loc = pyro.deterministic("loc", z + self.offset, event_dim=0)
            pyro.sample("x", dist.Normal(loc, 1.0), obs=x)

    def guide(self, x):
        with documents(x):
            pyro.sample("z_decentered", self.normal((x - 3) / 2))

    return Case(Model(model), Guide(guide, **fault), list(3 + torch.randn(n)))


def matrix(n, **fault):
    def model(self, x):
        with documents(x):
            z = pyro.sample("z", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0).to_event(2), obs=x)

    def guide(self, x):
        with documents(x):
            pyro.sample("z", self.normal(x / 2).to_event(2))

    return Case(Model(model), Guide(guide, **fault), list(torch.randn(n, 2, 3)))


def covariates(n, **fault):
    """Dicts, with an array, a number and an index into a table."""
    means = torch.tensor([-4.0, 0.0, 4.0])

    def model(self, batch):
        with documents(batch["y"]):
            z = pyro.sample("z", dist.Normal(means[batch["group"]], 1.0))
            loc = z[..., None] + batch["dose"][:, None] + self.offset
            pyro.sample("y", dist.Normal(loc, 1.0).to_event(1), obs=batch["y"].float())

    def guide(self, batch):
        loc = (means[batch["group"]] + batch["y"][:, 0].float() - batch["dose"]) / 2
        with documents(loc):
            pyro.sample("z", self.normal(loc))

    items = [
        {"name": "a", "group": at % 3, "dose": torch.randn(()), "y": torch.randn(1).numpy()}
        for at in range(n)
    ]
    return Case(Model(model), Guide(guide, **fault), items)


def inner_plate(n, **fault):
    def model(self, x):
        with pyro.plate("documents", len(x), dim=-2), pyro.plate("features", 3, dim=-1):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0), obs=x)

    def guide(self, x):
        with pyro.plate("documents", len(x), dim=-2), pyro.plate("features", 3, dim=-1):
            pyro.sample("z", self.normal(x / 2))

    return Case(Model(model), Guide(guide, **fault), list(torch.randn(n, 3)))


def padded_steps(n, **fault):
    """Its only latent has a vector for each step."""

    def model(self, batch):
        x, _, mask, _ = batch
        with documents(x):
            z = pyro.sample("z", ppl.Padded(dist.Normal(0 * x, 1.0).to_event(1), mask))
            each = dist.Normal(z + self.offset, 1.0).to_event(1)
            pyro.sample("x", each.mask(mask).to_event(1), obs=x)

    def guide(self, batch):
        x, _, mask, _ = batch
        with documents(x):
            pyro.sample("z", ppl.Padded(self.normal(x / 2).to_event(1), mask))

    return Case(Model(model, padded), Guide(guide, **fault), sequences(n, 2))


def masked_steps(n, **fault):
    """Documents are padded already, and the guide is absurd there."""

    def model(self, batch):
        x, mask = batch
        with documents(x):
            prior = dist.Normal(torch.zeros(4, 2), 1.0).to_event(1)
            z = pyro.sample("z", prior.mask(mask).to_event(1))
            each = dist.Normal(z + self.offset, 1.0).to_event(1)
            pyro.sample("x", each.mask(mask).to_event(1), obs=x)

    def guide(self, batch):
        x, mask = batch
        each = self.normal((x / 2).where(mask[..., None], 50)).to_event(1)
        with documents(x):
            pyro.sample("z", each.mask(mask).to_event(1))

    items = [(torch.randn(4, 2), torch.arange(4) <= at % 4) for at in range(n)]
    return Case(Model(model), Guide(guide, **fault), items)


def numbered_steps(n, dim=(2,), **fault):
    """As Pyro's deep Markov model is written. It takes no particles."""

    def model(x, backwards, mask, lengths):
        offset = pyro.param("offset", torch.zeros(()))
        with pyro.plate("data", len(x)):
            for t in pyro.markov(range(x.shape[1])):
                with poutine.mask(mask=mask[:, t]):
                    prior = dist.Normal(torch.zeros(dim), 1.0).to_event(len(dim))
                    z = pyro.sample(f"z_{t + 1}", prior).view(x[:, t].shape)
                    each = dist.Normal(z + offset, 1.0).to_event(len(dim))
                    pyro.sample(f"x_{t + 1}", each, obs=x[:, t])

    def guide(x, backwards, mask, lengths):
        with pyro.plate("data", len(x)):
            for t in pyro.markov(range(x.shape[1])):
                own = backwards[range(len(x)), (lengths - 1 - t).clamp(min=0)]
                each = faulty.normal(own / 2).to_event(len(dim))
                pyro.sample(f"z_{t + 1}", each.mask(mask[:, t])).view(own.shape)

    faulty = Guide(None, **fault).requires_grad_(False)
    return Case(*ppl.from_pyro(model, guide, plate="data", collate=padded), sequences(n, *dim))


def numbered_scalars(n, **fault):
    return numbered_steps(n, dim=(), **fault)


def missing_values(n, **fault):
    """By `obs_mask`, whose latent is the value that is missing."""

    def model(self, batch):
        x, is_seen = batch
        with documents(x):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0), obs=x, obs_mask=is_seen)

    def guide(self, batch):
        x, is_seen = batch
        with documents(x):
            z = pyro.sample("z", self.normal(is_seen * x / 2, torch.where(is_seen, HALF, 1.0)))
            pyro.sample("x_unobserved", dist.Normal(z, 1.0).mask(~is_seen))

    items = [(torch.randn(()), torch.tensor(at % 3 > 0)) for at in range(n)]
    return Case(Model(model), Guide(guide, **fault), items)


def corpus_latent(n, **fault):
    """The guide's posterior of the centre is wide, and far from its prior."""

    def model(self, x):
        centre = pyro.sample("centre", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with documents(x):
            z = pyro.sample("z", dist.Normal(centre, 1.0).to_event(1))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0).to_event(1), obs=x)

    def guide(self, x):
        centre = pyro.sample("centre", dist.Normal(torch.full([2], 5.0), 2.0).to_event(1))
        with documents(x):
            pyro.sample("z", self.normal((x + centre) / 2).to_event(1))

    return Case(Model(model), Guide(guide, **fault), list(5 + torch.randn(n, 2)))


def only_a_corpus_latent(n):
    def model(self, x):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        with documents(x):
            pyro.sample("x", dist.Normal(centre, 1.0), obs=x)

    def guide(self, x):
        pyro.sample("centre", self.normal(torch.zeros(())))

    return Case(Model(model), Guide(guide), list(torch.randn(n)))


def _mixture(enumerate_in=None, has_z=False):
    means = torch.tensor([-1.0, 0.0, 1.0])
    how = {role: {"enumerate": "parallel"} for role in [enumerate_in]}

    def model(self, x):
        with documents(x):
            k = pyro.sample("k", dist.Categorical(torch.ones(3)), infer=how.get("model", {}))
            z = pyro.sample("z", dist.Normal(0.0, 1.0)) if has_z else 0
            pyro.sample("x", dist.Normal(means[k] + z + self.offset, 1.0), obs=x)

    def guide(self, x):
        logits = -((x[:, None] + self.shift - means) ** 2) / 2 / self.width**2
        with documents(x):
            if has_z:
                pyro.sample("z", self.normal(x * 3 / 8, math.sqrt(5 / 8)))  # nearly exact
            else:
                pyro.sample("k", dist.Categorical(logits=logits), infer=how.get("guide", {}))

    return Model(model), guide


def discrete(n, **fault):
    model, guide = _mixture()
    return Case(model, Guide(guide, **fault), list(torch.randn(n)))


def enumerated_by_the_guide(n, **fault):
    model, guide = _mixture("guide")
    return Case(model, Guide(guide, **fault), list(torch.randn(n)))


def enumerated_beside_a_latent(n, **fault):
    model, guide = _mixture("model", has_z=True)
    return Case(model, Guide(guide, **fault), list(torch.randn(n)))


def only_enumerated(n):
    return Case(_mixture("model")[0], None, list(torch.randn(n)))


def no_latents(n):
    def model(self, x):
        with documents(x):
            pyro.sample("x", dist.Normal(self.offset, 1.0), obs=x)

    return Case(Model(model), None, list(torch.randn(n)))


def words(n, **fault):
    """Texts, whose collate counts two words. The share of the first has a Beta posterior."""

    def collate(texts):
        return torch.tensor([[getattr(e, "text", e).count(w) for w in "ab"] for e in texts]).float()

    def model(self, counts):
        with documents(counts):
            share = pyro.sample("share", dist.Dirichlet(self.offset.exp() * torch.ones(2)))
            pyro.sample("words", dist.Multinomial(8, share), obs=counts)

    def guide(self, counts):
        with documents(counts):
            pyro.sample("share", dist.Dirichlet((1 + counts + self.shift * first) / self.width**2))

    first = torch.tensor([1.0, 0.0])
    texts = [" ".join(["a"] * (at % 9) + ["b"] * (8 - at % 9) + ["cut"] * at) for at in range(n)]
    return Case(Model(model, collate), Guide(guide, **fault), texts)


def texts_with_steps(n, **fault):
    """Texts with no latent of the whole document. Each word is a step."""

    def collate(texts):
        sizes = ([len(word) for word in getattr(e, "text", e).split()] for e in texts)
        return padded([torch.tensor(each).float()[:, None].expand(-1, 2) for each in sizes])

    model, guide, _ = numbered_steps(n, **fault)
    pair = ppl.from_pyro(model.program, guide.program, plate="data", collate=collate)
    return Case(*pair, [" ".join(["word"] * (1 + at % 3) + ["x" * (1 + at)]) for at in range(n)])


def heavy_tails(n):
    """No moment is finite, and the site's name is markup."""

    def model(self, x):
        with documents(x):
            z = pyro.sample(ODD_NAME, dist.Cauchy(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0).to_event(1), obs=x)

    def guide(self, x):
        with documents(x):
            pyro.sample(ODD_NAME, dist.StudentT(2.0, x + self.shift, self.width).to_event(1))

    return Case(Model(model), Guide(guide), list(torch.randn(n, 2)))


def number_for_each_step(n):
    """One site, whose size varies between documents, beside a latent of the whole document."""

    def model(self, batch):
        x, _, mask, _ = batch
        with documents(x):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            prior = dist.Normal(level[..., None] + 0 * x, 1.0)
            z = pyro.sample("z", prior.mask(mask).to_event(1))
            pyro.sample("x", dist.Normal(z + self.offset, 1.0).mask(mask).to_event(1), obs=x)

    def guide(self, batch):
        x, _, mask, lengths = batch
        with documents(x):
            level = pyro.sample("level", self.normal(x.sum(1) / (2 + lengths)))
            pyro.sample("z", self.normal((x + level[..., None]) / 2).mask(mask).to_event(1))

    return Case(Model(model, padded), Guide(guide), sequences(n))


def two_levels(n, step=lambda loc: dist.Normal(loc, 1.0)):
    """Numbered steps of one number each, under a latent of the whole document."""

    def model(self, batch):
        x, _, mask, _ = batch
        with documents(x):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            for t in range(x.shape[1]):
                z = pyro.sample(f"z_{t}", step(level).mask(mask[:, t]))
                pyro.sample(f"x_{t}", dist.Normal(z + self.offset, 1).mask(mask[:, t]), obs=x[:, t])

    def guide(self, batch):
        x, _, mask, lengths = batch
        with documents(x):
            pyro.sample("level", self.normal(x.sum(1) / (2 + lengths)))
            for t in range(x.shape[1]):
                pyro.sample(f"z_{t}", step(x[:, t] / 2).mask(mask[:, t]))

    return Case(Model(model, padded), Guide(guide), sequences(n))


def discrete_steps(n):
    return two_levels(n, lambda loc: dist.Categorical(logits=torch.stack([loc, -loc], -1)))


def binary_steps(n):
    return two_levels(n, lambda loc: dist.Bernoulli(logits=loc))


def texts_with_a_mixture(n):
    """Texts, and no guide."""
    model = _mixture("model")[0]
    model.collate = lambda texts: torch.tensor([len(getattr(e, "text", e)) / 50 for e in texts])
    return Case(model, None, words(n).documents)


WITH_AN_EXACT_GUIDE = [
    *(scalar, one_dimension, vector, matrix, covariates, inner_plate, padded_steps, masked_steps),
    *(numbered_steps, numbered_scalars, missing_values, corpus_latent, discrete, words),
    *(enumerated_by_the_guide, reparameterised),
]
ALL = [
    *WITH_AN_EXACT_GUIDE,
    *(enumerated_beside_a_latent, only_enumerated, only_a_corpus_latent, no_latents),
    *(texts_with_steps, heavy_tails, number_for_each_step, two_levels, discrete_steps),
    *(binary_steps, texts_with_a_mixture),
]
