import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import END, SMALL, batch_of, two_word_tokenizer
from ppl_models.data.config import LengthConfig
from ppl_models.text.tokenizer import Tokenizer
from ppl_models.train.loader import shuffled_groups

PIECES = ["The cat", " ", ". ", "? ", "\n", "e.g. ", "é", "猫。", "🙂", '."', "$x_1$", END, "..."]


@pytest.fixture(scope="module")
def model(decoder):
    return ppl.HTHVAE(decoder, **SMALL)


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_markers_go_between_the_tokens_of_the_whole_text(model, text):
    assume(text.strip())
    tokenizer, marker = model.decoder.tokenizer, model.decoder.marker
    batch = batch_of(model, [text])
    *body, last = batch.tokens[0].tolist()
    own = [token for token in body if token != marker]
    assert own == tokenizer.backend(text.strip(), split_special_tokens=True).input_ids
    assert tokenizer.decode(own) == text.strip()
    assert last == tokenizer.end not in body
    assert batch.token_count == len(own) + 1
    assert body.count(marker) + 1 == len(batch.sentences[0]) == batch.sentence_mask.sum()
    sentences = np.split(own, batch.encodings[0].token_breaks)
    assert [tokenizer.decode(each).strip() for each in sentences] == batch.sentences[0]
    assert all(batch.sentences[0])


def test_abbreviations_and_decimals_do_not_end_sentences(model):
    sentences = ["Dr. Lee et al. found 3.5 cats, e.g. in Fig. 2 here.", "Why?", "No one knows"]
    batch = batch_of(model, [" ".join(sentences), "One"])
    assert batch.sentences == [sentences, ["One"]]
    assert batch.sentence_mask.tolist() == [[True] * 3, [True, False, False]]


def test_every_model_keeps_the_same_documents_up_to_the_exact_limit(model, decoder):
    # "~" is one token; the two sentences add one marker, and start-of-text one position.
    texts = ["~" * 127, "~" * 128, "x! X" + "~" * 122, "x! X" + "~" * 123, "~" * 10**6]
    for each in (model, ppl.LM(decoder)):
        with pytest.warns(UserWarning, match="Skipped 3 of 5 documents: 3 too long"):
            kept = each.keep(texts, skip_long=True)
        assert [document.row for document in kept] == [0, 2]
        assert np.isfinite(ppl.Run(ppl.LM(decoder)).evaluate(kept[:]).perplexity)


def test_length_filter_includes_its_ends(model):
    lengths = LengthConfig(min_tokens=2, max_tokens=3)
    kept = model.filter_by_length(["~" * n for n in range(1, 5)], lengths)
    assert kept.texts == ["~~", "~~~"]
    assert kept.skipped == [(0, "under 2 tokens"), (3, "over 3 tokens")]


def test_a_tokenizer_that_alters_text_says_so():
    with pytest.warns(UserWarning, match="cannot spell 1 document"):
        Tokenizer(two_word_tokenizer(), 10).filter_by_length(
            ppl.Corpus(["a b", "a c"]), titles=False
        )


@given(st.lists(st.integers(1, 99), min_size=1, max_size=300), st.integers(1, 9), st.integers())
def test_an_epoch_has_every_document_once(lengths, size, seed):
    groups = shuffled_groups(lengths, size, seed)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert len(groups) == -(-len(lengths) // size)
    assert max(map(len, groups)) <= size


def test_batches_are_seeded_and_need_little_padding():
    lengths = np.random.default_rng(0).integers(150, 300, 1000)
    one, again, other = (np.concatenate(shuffled_groups(lengths, 8, seed)) for seed in (0, 0, 1))
    assert (one == again).all()
    assert (one != other).any()
    assert lengths[one].reshape(-1, 8).max(1).sum() * 8 < 1.02 * lengths.sum()
