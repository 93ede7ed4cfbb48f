import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

import ppl_models as ppl

TEXTS = st.lists(st.lists(st.sampled_from("abc."), max_size=9), min_size=1, max_size=6)


def nltks(candidate, references, order):
    return sentence_bleu(references, candidate, [1 / order] * order, SmoothingFunction().method1)


@settings(max_examples=200)
@given(TEXTS, TEXTS)
@example([[], []], [[]])
@example([[*"aaab"], [*"aaab"], [*"aa"]], [[*"aab"], [*"aaaaa"]])
def test_it_is_nltks(candidates, references):
    found = ppl.bleu(map(" ".join, candidates), map(" ".join, references))
    for order in (2, 3, 4):
        wanted = np.mean([nltks(each, references, order) for each in candidates])
        assert found[f"bleu_{order}"] == pytest.approx(wanted, abs=1e-9)
        if len(candidates) == 1:
            assert found[f"self_bleu_{order}"] is None
            continue
        each = [
            nltks(c, candidates[:i] + candidates[i + 1 :], order) for i, c in enumerate(candidates)
        ]
        assert found[f"self_bleu_{order}"] == pytest.approx(np.mean(each), abs=1e-9)


def test_words_keep_their_case_and_marks_and_punctuation_stands_alone():
    found = ppl.bleu(["The हिन्दी, (sic)."], ["the हिन्दी ,\n( sic ) ."])
    assert found["bleu_2"] == pytest.approx((6 / 7 * 5 / 6) ** 0.5)


@pytest.mark.parametrize("candidates", [[], "a text", [None]])
def test_what_is_not_texts_is_refused(candidates):
    with pytest.raises(ppl.InputError, match="candidates"):
        ppl.bleu(candidates, ["a"])


def test_the_command(command, tmp_path):
    (ours := tmp_path / "ours.jsonl").write_text('{"text": "a b c"}\n{"text": ""}\n{"text": "a b"}')
    (theirs := tmp_path / "theirs.csv").write_text("body\na b d\n")
    found = command("bleu", ours, theirs, "--text-field", "body", "--candidate-field", "text")
    counts = {"candidates": 2, "references": 1, "skipped": 1}
    assert found == ppl.bleu(["a b c", "a b"], ["a b d"]) | counts
    assert "Skipped 1 of 3" in command.stderr


@pytest.mark.parametrize(
    "text", ["他来了她走了我们都很高兴", "きょうはいいてんきですね", "กขคงจฉชซญดตถ"]
)
def test_scripts_without_spaces_count_characters(text):
    other = text[:5] + text[0] + text[6:]
    found = ppl.bleu([text], [other])
    assert found == ppl.bleu([" ".join(text)], [" ".join(other)])
    assert found["bleu_2"] == pytest.approx((11 / 12 * 9 / 11) ** 0.5)
