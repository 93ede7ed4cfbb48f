"""Small models that are hard to anneal, each with documents whose log p(x) is known exactly.

No answer uses torch: each is a closed form from SciPy, or a sum over a fine grid.
"""

import math
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import nn
from torch.distributions.transforms import AffineTransform, SigmoidTransform


class Program(nn.Module):
    """A model from a function that samples one batch inside the documents' plate."""

    def __init__(self, body, dim=-1):
        super().__init__()
        self.body, self.dim = body, dim

    def collate(self, documents):
        return torch.tensor(np.array(documents), dtype=torch.float32)

    def forward(self, x):
        with pyro.plate("documents", len(x), dim=self.dim):
            self.body(x)


class Case(NamedTuple):
    model: Program
    documents: list
    exact: object  # a function of one document
    guide: object = None  # with None, the prior

    def answers(self):
        return [float(self.exact(np.array(each))) for each in self.documents]

    def pair(self):
        return self.model, self.guide or pyro.poutine.block(self.model.forward, hide=["x"])


def one_latent(prior, likelihood):
    return Program(lambda x: pyro.sample("x", likelihood(pyro.sample("h", prior)), obs=x))


def integral(log_density, low, high):
    grid, step = np.linspace(low, high, 400_001, retstep=True)
    return special.logsumexp(log_density(grid)) + math.log(step)


def dirichlet(alpha, documents, exact_guide=False):
    size, total = len(documents[0]), sum(documents[0])
    model = one_latent(
        dist.Dirichlet(torch.full([size], alpha)), lambda h: dist.Multinomial(total, h)
    )
    guide = Program(lambda x: pyro.sample("h", dist.Dirichlet(alpha + x))) if exact_guide else None
    exact = stats.dirichlet_multinomial(np.full(size, alpha), total).logpmf
    return Case(model, documents, exact, guide)


def gamma(shape, rate, documents):
    def exact(x):
        return stats.nbinom(shape, rate / (1 + rate)).logpmf(x).sum()

    size = np.shape(documents[0])
    prior = dist.Gamma(shape, rate).expand(size).to_event(len(size))
    return Case(one_latent(prior, lambda h: dist.Poisson(h).to_event(len(size))), documents, exact)


def beta(a, b, trials, documents):
    model = one_latent(dist.Beta(a, b), lambda h: dist.Binomial(trials, h))
    return Case(model, documents, stats.betabinom(trials, a, b).logpmf)


def noisy(prior, known, mean, noise, documents, ends=(-10, 10)):
    """x ~ N(mean(h), noise). A document may be a vector, with an h for each of its numbers."""

    def exact(x):
        def joint(h, value):
            return known.logpdf(h) + stats.norm(mean(torch.tensor(h)), noise).logpdf(value)

        return sum(integral(lambda h, v=v: joint(h, v), *ends) for v in np.ravel(x))

    size = np.shape(documents[0])
    model = one_latent(
        prior.expand(size).to_event(len(size)),
        lambda h: dist.Normal(mean(h), noise).to_event(len(size)),
    )
    return Case(model, documents, exact)


def funnel(documents, layout="vector"):
    """v ~ N(0, 3), h_i ~ N(0, exp(v / 2)), x_i ~ N(h_i, 0.1)."""

    def vector(x):
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        scale = (v / 2).exp()[:, None] if layout == "indexed" else (v / 2).exp()[..., None]
        h = pyro.sample("h", dist.Normal(torch.zeros(9), scale).to_event(1))
        pyro.sample("x", dist.Normal(h, 0.1).to_event(1), obs=x)

    def nested(x):
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        with pyro.plate("items", 9, dim=-1):
            h = pyro.sample("h", dist.Normal(0.0, (v / 2).exp()))
            pyro.sample("x", dist.Normal(h, 0.1), obs=x)

    def exact(x):
        def joint(v):
            each = stats.norm(0, np.sqrt(np.exp(v) + 0.01)[:, None]).logpdf(x)
            return stats.norm(0, 3).logpdf(v) + each.sum(1)

        return integral(joint, -25, 25)

    return Case(Program(nested, -2) if layout == "nested" else Program(vector), documents, exact)


def cauchy_funnel(documents):
    """A scale over latents that are not Normal. Cauchy noise keeps the sum in closed form."""

    def body(x):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 3.0))
        h = pyro.sample("h", dist.Cauchy(torch.zeros(6), scale[..., None]).to_event(1))
        pyro.sample("x", dist.Cauchy(h, 0.3).to_event(1), obs=x)

    def exact(x):
        def joint(v):
            each = stats.cauchy(0, np.exp(v)[:, None] + 0.3).logpdf(x)
            return stats.norm(0, 3).logpdf(v) + each.sum(1)

        return integral(joint, -25, 25)

    return Case(Program(body), documents, exact)


def unknown_scale(prior, known, documents):
    def exact(x):
        def joint(u):
            return known.logpdf(np.exp(u)) + u + stats.norm(0, np.exp(u)).logpdf(x)

        return integral(joint, -30, 30)

    return Case(one_latent(prior, lambda h: dist.Normal(0.0, h)), documents, exact)


def learned_concentration(documents):
    def body(x):
        alpha = pyro.sample("alpha", dist.LogNormal(-1.0, 1.5))
        h = pyro.sample("h", dist.Dirichlet(alpha[..., None] * torch.ones(6)))
        pyro.sample("x", dist.Multinomial(20, h), obs=x)

    def exact(x):
        def joint(u):
            alphas = np.exp(u)[:, None] * np.ones(6)
            return stats.norm(-1, 1.5).logpdf(u) + stats.dirichlet_multinomial.logpmf(x, alphas, 20)

        return integral(joint, -12, 10)

    return Case(Program(body), documents, exact)


def topics(documents):
    """Latent Dirichlet allocation with two topics, each word's own summed out in an inner plate."""
    table = np.array([[0.7, 0.29, 0.01], [0.01, 0.19, 0.8]])

    def body(x):
        shares = pyro.sample("shares", dist.Dirichlet(torch.full([2], 0.1)))
        with pyro.plate("words", x.shape[1], dim=-1):
            topic = pyro.sample("topic", dist.Categorical(shares), infer={"enumerate": "parallel"})
            pyro.sample("x", dist.Categorical(torch.tensor(table).float()[topic]), obs=x.long())

    def exact(x):
        by_count = np.ones(1)  # of the words that the second topic wrote
        for word in x:
            by_count = np.convolve(by_count, table[:, word])
        second = np.arange(len(x) + 1)
        orders = special.beta(0.1 + second, 0.1 + len(x) - second) / special.beta(0.1, 0.1)
        return math.log(by_count @ orders)

    guide = Program(lambda x: pyro.sample("shares", dist.Dirichlet(torch.ones(2))), -2)
    return Case(Program(body, -2), documents, exact, guide)


def linear(size, noise, scale=1.0):
    """Through a float32 layer, with a posterior that is thin in half of the directions."""
    random = np.random.default_rng(0)
    weight = random.normal(size=(size // 2, size)).astype(np.float32)
    layer = nn.Linear(size, size // 2, bias=False)
    layer.weight.data = torch.tensor(weight)
    known = stats.multivariate_normal(cov=weight @ weight.T + noise**2 * np.eye(size // 2))
    model = one_latent(
        dist.Normal(torch.zeros(size), 1.0).to_event(1),
        lambda h: dist.Normal(layer(h), noise).to_event(1),
    )
    return Case(model, [scale * known.rvs(random_state=0)], known.logpdf)


def angle(documents):
    def exact(x):
        return integral(
            lambda h: stats.vonmises(0.5).logpdf(h) + stats.vonmises(8).logpdf(x - h),
            -math.pi,
            math.pi,
        )

    return Case(
        one_latent(dist.VonMises(0.0, 0.5), lambda h: dist.VonMises(h, 8.0)), documents, exact
    )


def below_a_bound(likelihood, known, documents):
    """The data's support depends on the latent."""

    def exact(x):
        return integral(lambda h: stats.gamma(2).logpdf(h) + known(h).logpdf(x), 1e-9, 40)

    return Case(one_latent(dist.Gamma(2.0, 1.0), likelihood), documents, exact)


def same(h):
    return h


NORMAL, KNOWN_NORMAL = dist.Normal(0.0, 1.0), stats.norm()
SCALED_BETA = dist.TransformedDistribution(dist.Beta(0.2, 0.2), AffineTransform(-1.0, 2.0))
LOGIT_NORMAL = dist.TransformedDistribution(
    dist.Normal(0.0, 3.0), [SigmoidTransform(), AffineTransform(2.0, 5.0)]
)
PATTERN = np.array([0.4, -1.2, 0.9, 1.7, -0.3, -0.8, 0.1, 1.1, -1.5])
FUNNEL = [0.05 * PATTERN, 2 * PATTERN, 30 * PATTERN, 300 * PATTERN]
COUNTS = [[0, 0, 16, 2, 2, 0], [12, 8, 0, 0, 0, 0], [0, 0, 0, 0, 0, 20]]
MANY_COUNTS = [[30] + [0] * 49, [0] * 20 + [25, 0, 4] + [0] * 26 + [1]]


def scaled_beta(documents):
    model = one_latent(SCALED_BETA, lambda h: dist.Binomial(10, (h + 1) / 2))
    return Case(model, documents, stats.betabinom(10, 0.2, 0.2).logpmf)


def logit_normal(documents):
    def exact(x):
        def joint(u):
            return stats.norm(0, 3).logpdf(u) + stats.norm(2 + 5 * special.expit(u), 0.2).logpdf(x)

        return integral(joint, -30, 30)

    return Case(one_latent(LOGIT_NORMAL, lambda h: dist.Normal(h, 0.2)), documents, exact)


CASES = {
    "Dirichlet(0.3), with its exact posterior": dirichlet(0.3, COUNTS, exact_guide=True),
    "Dirichlet(0.01)": dirichlet(0.01, COUNTS),
    "Dirichlet(0.02) over 50": dirichlet(0.02, MANY_COUNTS),
    "Dirichlet of unknown concentration": learned_concentration(COUNTS),
    "sparse topics, enumerated": topics([[0] * 8, [0, 2, 1, 2, 2, 0, 1, 1]]),
    "Gamma(0.1)": gamma(0.1, 1.0, [0, 1, 6]),
    "Gamma(0.001, 0.001)": gamma(0.001, 0.001, [0, 1, 500]),
    "20 of Gamma(0.05)": gamma(0.05, 1.0, [[0] * 20, [0] * 17 + [1, 3, 9]]),
    "counts of ten million": gamma(2.0, 1e-7, [1e7, 0]),
    "Beta(0.01, 0.01)": beta(0.01, 0.01, 20, [0, 7, 20]),
    "a million trials": beta(0.5, 0.5, 1_000_000, [0, 400_000, 1_000_000]),
    "a scaled Beta": scaled_beta([0, 4, 10]),
    "a scaled logit-normal": logit_normal([2.0, 4.0, 7.3]),
    "uniform, with data beyond its ends": noisy(
        dist.Uniform(100.0, 101.0), stats.uniform(100, 1), same, 0.05, [99.7, 100.5], (100, 101)
    ),
    "a half-Cauchy scale": unknown_scale(dist.HalfCauchy(1.0), stats.halfcauchy(), [1e-4, 1e4]),
    "an angle": angle([0.0, 3.1]),
    "a Pareto's scale": below_a_bound(
        lambda h: dist.Pareto(h, 3.0, validate_args=False),
        lambda h: stats.pareto(3, scale=h),
        [0.5, 9],
    ),
    "a uniform's end": below_a_bound(
        lambda h: dist.Uniform(0.0, h, validate_args=False), lambda h: stats.uniform(0, h), [0.5, 6]
    ),
    "two modes": noisy(NORMAL, KNOWN_NORMAL, torch.square, 0.1, [4.0, 0.0, 25.0]),
    "two thin modes": noisy(NORMAL, KNOWN_NORMAL, torch.abs, 0.002, [2.0]),
    "two unequal modes": noisy(NORMAL, KNOWN_NORMAL, lambda h: h * h + h / 4, 0.05, [4.0]),
    "256 modes": noisy(NORMAL, KNOWN_NORMAL, torch.square, 0.1, [[2.0] * 8]),
    "a wave": noisy(NORMAL, KNOWN_NORMAL, lambda h: (8 * h).sin(), 0.05, [0.5]),
    "data far from the prior": noisy(NORMAL, KNOWN_NORMAL, same, 0.5, [60.0], (30, 70)),
    "a Cauchy prior": noisy(
        dist.Cauchy(0.0, 1.0), stats.cauchy(), same, 2.0, [0.0, 9.0, 300.0], (-50, 350)
    ),
    "a funnel": funnel(FUNNEL),
    "a funnel in a plate": funnel(FUNNEL[::2], "nested"),
    "a funnel that does not broadcast": funnel(FUNNEL[::2], "indexed"),
    "thin in 5 of 10 directions": linear(10, 0.003),
    "thin in 40 of 80 directions": linear(80, 0.3),
}
# Each of its six latents has a narrow mode at the data and another at 0. Annealing misses some.
TOO_HARD = cauchy_funnel([0.1 * PATTERN[:6], 30 * PATTERN[:6]])
