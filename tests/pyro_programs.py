"""Pyro programs in the styles that people write, each with an answer that is known exactly."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints
from scipy import special, stats
from torch import nn
from torch.nn.utils.rnn import pad_sequence

A, STEP, NOISE = 0.8, 0.6, 0.5  # z_t ~ N(A z_{t-1}, STEP), with z_0 = 0, and x_t ~ N(z_t, NOISE)


def sequences(count, lengths=(1, 7), seed=0):
    random = np.random.default_rng(seed)
    found = []
    for length in random.integers(*lengths, size=count):
        z, xs = 0.0, []
        for _ in range(length):
            z = A * z + STEP * random.normal()
            xs.append(z + NOISE * random.normal())
        found.append(torch.tensor(xs, dtype=torch.float32))
    return found


def kalman(x):
    """log p(x), and the smoothed means."""
    mean, variance, log_p, filtered = 0.0, 0.0, 0.0, []
    for value in x.tolist():
        mean, variance = A * mean, A**2 * variance + STEP**2
        log_p += stats.norm(mean, (variance + NOISE**2) ** 0.5).logpdf(value)
        gain = variance / (variance + NOISE**2)
        mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        filtered.append((mean, variance))
    smoothed = [mean]
    for mean, variance in filtered[-2::-1]:
        gain = A * variance / (A**2 * variance + STEP**2)
        smoothed.append(mean + gain * (smoothed[-1] - A * mean))
    return log_p, smoothed[::-1]


def padded(documents, width=None):
    x = pad_sequence(list(documents), batch_first=True)
    x = nn.functional.pad(x, (0, (width or x.shape[1]) - x.shape[1]))
    return x, torch.arange(x.shape[1]) < torch.tensor([len(each) for each in documents])[:, None]


def masked_sample(style, name, distribution, mask, obs=None):
    """A site with one number for each document, masked in one of Pyro's ways."""
    if style == "poutine.mask":
        with poutine.mask(mask=mask):
            return pyro.sample(name, distribution, obs=obs)
    return pyro.sample(name, distribution.mask(mask), obs=obs)


class Chain:
    """A site for each step, in `pyro.markov`. The guide can hold the exact posterior's means."""

    def __init__(self, style=".mask", guide_style=None):
        self.style, self.guide_style = style, guide_style or style

    def model(self, x, mask):
        z = 0.0
        with pyro.plate("sequences", len(x)):
            for t in pyro.markov(range(x.shape[1])):
                z = masked_sample(self.style, f"z_{t + 1}", dist.Normal(A * z, STEP), mask[:, t])
                likelihood = dist.Normal(z, NOISE)
                masked_sample(self.style, f"x_{t + 1}", likelihood, mask[:, t], obs=x[:, t])

    def guide(self, x, mask):
        weights = pyro.param("weights", torch.tensor([0.2, 0.4, 0.0]))
        scale = pyro.param("scale", torch.tensor(0.6), constraint=constraints.positive)
        z, later = 0.0, nn.functional.pad(x[:, 1:], (0, 1))
        with pyro.plate("sequences", len(x)):
            for t in pyro.markov(range(x.shape[1])):
                loc = weights[0] * z + weights[1] * x[:, t] + weights[2] * later[:, t]
                z = masked_sample(
                    self.guide_style, f"z_{t + 1}", dist.Normal(loc, scale), mask[:, t]
                )


class SharedMean:
    """mu ~ N(0, 1) for the corpus, and for each document z ~ N(mu, 1) and x ~ N(z, 1)."""

    def __init__(self, size=None):
        self.size = size  # with it, documents are (x, index), and the plate is a subsample

    def plate(self, x, index):
        if self.size is None:
            return pyro.plate("data", len(x))
        return pyro.plate("data", self.size, subsample=index)

    def model(self, x, index=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.deterministic("twice", 2 * mu)
        with self.plate(x, index):
            z = pyro.sample("z", dist.Normal(mu, 1.0))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x)

    def guide(self, x, index=None):
        loc = pyro.param("loc", torch.tensor(0.0))
        scale = pyro.param("scale", torch.tensor(0.5), constraint=constraints.positive)
        mu = pyro.sample("mu", dist.Normal(loc, scale))
        with self.plate(x, index):
            pyro.sample("z", dist.Normal((mu + x) / 2, 0.5**0.5))  # exact, given mu

    @staticmethod
    def exact(x):
        """The mean and the standard deviation of p(mu | x)."""
        precision = 1 + len(x) / 2
        return float(x.sum()) / 2 / precision, precision**-0.5


class Mixture(nn.Module):
    """y is one of two, z ~ N(0, 1) and x ~ N(z + centre_y, 0.5), in a plate that has no size."""

    centres, shares = torch.tensor([-2.0, 2.0]), torch.tensor([0.3, 0.7])

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(1, 2)

    def model(self, x):
        pyro.module("mixture", self)
        with pyro.plate("data"):
            z = pyro.sample("z", dist.Normal(torch.zeros(len(x)), 1.0))
            y = pyro.sample("y", dist.OneHotCategorical(self.shares.expand(len(x), 2)))
            pyro.sample("x", dist.Normal(z + y @ self.centres, 0.5), obs=x)

    def guide(self, x):
        with pyro.plate("data"):
            y = pyro.sample("y", dist.OneHotCategorical(logits=self.classifier(x[:, None])))
            pyro.sample("z", dist.Normal(0.8 * (x - y @ self.centres), 0.2**0.5))

    def joint(self, x):
        """log p(x, y), [documents, 2]"""
        each = stats.norm(self.centres.numpy(), 1.25**0.5).logpdf(x.numpy()[:, None])
        return each + self.shares.log().numpy()

    def exact(self, x):
        return special.logsumexp(self.joint(x), 1)


class Autoencoder(nn.Module):
    """Linear, so that p(x) is Gaussian. Its encoder has dropout and running means."""

    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(2, 4)
        self.encoder = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 4))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        noise = pyro.param("noise", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("data", len(x)):
            z = pyro.sample("latent", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("obs", dist.Normal(self.decoder(z), noise).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, -1)
        with pyro.plate("data", len(x)):
            pyro.sample("latent", dist.Normal(loc, log_scale.exp()).to_event(1))

    def exact(self, x, noise):
        weight, bias = (each.detach().numpy() for each in self.decoder.parameters())
        covariance = weight @ weight.T + float(noise) ** 2 * np.eye(4)
        return stats.multivariate_normal(bias, covariance).logpdf(x.numpy())


def points(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    z, noise = (torch.randn(count, size, generator=generator) for size in (2, 4))
    return z @ torch.tensor([[1.0, 0, 1, -1], [0, 1, 1, 1]]) + 0.5 * noise + 1
