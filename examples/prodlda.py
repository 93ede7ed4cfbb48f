"""ProdLDA (Srivastava and Sutton, 2017), a topic model that uses no network of ours."""

import functools

import pyro
import torch
from pyro.distributions import Categorical, Normal
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn


class ProdLDA(nn.Module):
    def __init__(self, vocabulary, topics=20):
        super().__init__()
        self.options = {"vocabulary": vocabulary, "topics": topics}
        counter = CountVectorizer(vocabulary=vocabulary)
        self.count = functools.cache(lambda text: counter.transform([text]))
        self.beta = nn.Linear(topics, len(vocabulary))

    @classmethod
    def options_from(cls, corpus):
        counter = CountVectorizer(stop_words="english", max_features=2000).fit(corpus.texts)
        return {"vocabulary": counter.get_feature_names_out().tolist()}

    def collate(self, documents):
        """[documents, vocabulary]: how often each word occurs."""
        return torch.cat([torch.tensor(self.count(d.text).toarray()) for d in documents]).float()

    def token_count(self, document):
        return self.count(document.text).sum()

    def forward(self, counts):
        with pyro.plate("documents", len(counts)):
            h = pyro.sample("h", Normal(counts.new_zeros(self.beta.in_features), 1).to_event(1))
            theta = pyro.deterministic("theta", h.softmax(-1), event_dim=1)
            words = Categorical(logits=10 * self.beta(theta))  # 10, so that topics form sooner
            pyro.factor("tokens", (counts * words.logits).sum(-1))


class Guide(nn.Module):
    def __init__(self, model, width=256):
        super().__init__()
        words, topics = model.beta.weight.shape
        self.net = nn.Sequential(nn.Linear(words, width), nn.Tanh(), nn.Linear(width, 2 * topics))

    def forward(self, counts):
        loc, scale = self.net(nn.functional.normalize(counts.sqrt(), dim=-1)).chunk(2, -1)
        with pyro.plate("documents", len(counts)):
            pyro.sample("h", Normal(loc, nn.functional.softplus(scale) + 1e-4).to_event(1))
