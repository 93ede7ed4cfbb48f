"""On a small corpus, rare words take their vectors from the decoder, and keep them."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, stories
from ppl_models.guides import Amortized
from ppl_models.text.lexicon import Lexicon
from ppl_models.text.rare_words import from_embeddings, rare_tokens


@pytest.mark.parametrize(("count", "least"), [(100, 10), (1000, 100), (5000, 20), (50_000, 2)])
def test_fewer_words_are_rare_in_a_larger_corpus(count, least):
    documents = (
        np.array([0, 0] * (at < least - 1) + [1] * (at < least) + [2]) for at in range(count)
    )
    assert rare_tokens(documents, count, 4).tolist() == [True, False, False, True]


def test_a_rare_words_vector_is_that_of_scikit_learns_ridge_regression():
    rows, is_rare = torch.tensor([0, *range(1, 40)]), torch.arange(40) >= 25
    vectors, embeddings = torch.randn(40, 5), torch.randn(40, 7)
    known, own = embeddings[1:].numpy(), normalize(vectors[1:].numpy())
    known = normalize(known - known.mean(0))
    ridge = Ridge(10, fit_intercept=False).fit(known, own - own.mean(0))
    found = from_embeddings(Lexicon(rows, vectors), embeddings, is_rare).vectors[1:].numpy()
    np.testing.assert_allclose(found[24:], own.mean(0) + ridge.predict(known[24:]), atol=1e-5)
    np.testing.assert_allclose(found[:24], own[:24], atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_first_stage_turns_only_the_vectors_of_common_words(decoder):
    model, texts = ppl.HTHVAE(decoder, **SMALL), stories(60)
    texts[:4] = [f"{text} Zzz." for text in texts[:4]]
    guide, starts = Amortized(model, **SMALL_GUIDE), []
    tables = [model.decoder.topics.words, guide.encoder.words]

    def note(_):
        starts.extend(table.weight.detach().clone() for table in tables)

    ppl.fit(model, guide, texts, topic_steps=20, steps=0, valid_size=0, callbacks=[note])
    rare, common = (model.decoder.lm.tokenizer.convert_tokens_to_ids(each) for each in "Z.")
    for table, start in zip(tables, starts, strict=False):
        cosines = torch.cosine_similarity(table.weight, start)[table.rows[[rare, common]]]
        assert table.rows[rare] > 0 and cosines[0] > 0.99999 and cosines[1] < 0.9999
