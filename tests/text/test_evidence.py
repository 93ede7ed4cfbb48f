import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import SMALL_GUIDE, batch_of, shake
from ppl_models.guides import TopDown
from ppl_models.text.encoders.evidence import TokenWeights


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=12), min_size=1, max_size=3))
def test_a_tokens_weight_follows_its_repeats_within_its_own_document(documents):
    weights, wanted = TokenWeights(), []
    weights.by_repeats.data = torch.arange(8.0) / 3
    for tokens in documents:
        pairs = [*zip([None, *tokens], tokens, strict=False)]
        for at, token in enumerate(tokens):
            wanted.append(2 * min(tokens[:at].count(token), 3) + (pairs[at] in pairs[:at]))
    found = weights([*map(np.array, documents)], torch.zeros(len(wanted)))
    assert found.log().round().tolist() == wanted


def test_the_default_guide_passes_its_check_and_leaves_the_models_words_alone(make_pair):
    model, _ = make_pair()
    guide = TopDown(model, **SMALL_GUIDE)
    shake(model, guide)
    batch = batch_of(model, ["A dog. A dog. The cat paints.", "Why?"])
    report = ppl.check_guide(model, guide, batch)
    assert report.smc
    assert not report.warnings
    assert guide.options["encoder"] == "evidence"
    guide.encoder(batch).document.sum().backward()
    assert model.decoder.topics.words.weight.grad is None
