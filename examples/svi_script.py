"""Train HT-HVAE with Pyro's own SVI: python svi_script.py DATA RUN [DECODER]"""

import itertools
import sys

import pyro

import ppl_models as ppl


def train(corpus, model, first_steps=600, steps=100, rate=40):
    guide, elbo = ppl.guides.MeanField(model), ppl.ELBO(rate=rate)

    def stage(steps, size, lr):
        adam = pyro.optim.ClippedAdam(lambda name: {"lr": 1e-4 if ".lm." in name else lr})
        svi = pyro.infer.SVI(model.train(), guide.train(), adam, elbo)
        epochs = (model.batches(corpus, size, seed=seed) for seed in itertools.count())
        for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            svi.step(batch)

    with model.count_likelihood(corpus):  # the latents learn from word counts, with no decoder
        stage(first_steps, size=32, lr=5e-3)
    stage(steps, size=4, lr=1e-3)
    return ppl.Run(model.eval(), guide.eval())


if __name__ == "__main__":
    data, out, *decoder = sys.argv[1:]
    train(ppl.Corpus.read(data), ppl.HTHVAE(*decoder)).save(out)
