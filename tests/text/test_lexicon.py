import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfTransformer

from ppl_models.text.lexicon import make_lexicon


def test_the_vectors_are_the_svd_of_scikit_learns_tf_idf():
    random = np.random.default_rng(0)
    documents = [random.integers(10, size=8) for _ in range(30)]
    documents[0] = np.append(documents[0], [11, 11, 11])  # often, but in one document
    rows, vectors = make_lexicon(documents, len(documents), vocabulary=13, dimensions=64)
    assert rows[10:].tolist() == [0, 0, 0]
    assert sorted(rows[:10].tolist()) == list(range(1, 11))
    counts = np.stack([np.bincount(each, minlength=13)[:10] for each in documents])
    transformer = TfidfTransformer(smooth_idf=False, sublinear_tf=True).fit(counts)
    transformer.idf_ = transformer.idf_ - 1  # it adds 1 to the textbook's
    matrix = torch.tensor(transformer.transform(counts).toarray()).float()
    ours = vectors[rows[:10]]
    torch.testing.assert_close(ours @ ours.T, matrix.T @ matrix, atol=1e-4, rtol=0)


def test_a_corpus_with_no_common_token_has_only_the_shared_row():
    rows, vectors = make_lexicon([np.array([1, 2])], 1, vocabulary=4, dimensions=8)
    assert rows.tolist() == [0] * 4
    assert vectors.tolist() == [[0]]
