import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_models.text.decoders.cross_entropy import target_log_probs
from ppl_models.text.decoders.planned import TopicHead


@given(common=st.lists(st.integers(0, 6), unique=True), up_to_a_shift=st.booleans())
def test_the_term_gives_the_softmax_and_gradient_of_the_whole_table(common, up_to_a_shift):
    head = TopicHead(7, 3, torch.nn.Linear(4, 1))
    head.words.rows.zero_()[common] = torch.arange(1, len(common) + 1)
    states, plan, weight = torch.randn(7, 4), torch.randn(7, 3), torch.randn(7, 4)
    added = head.term(states, plan, up_to_a_shift)
    ours = target_log_probs(states, weight, None, torch.arange(7), added=added)
    whole = (states @ weight.T + head.logits(states, plan)).log_softmax(-1).diag()
    assert ours.tolist() == pytest.approx(whole.tolist(), abs=1e-5)
    slopes = (torch.autograd.grad(each.sum(), [*head.parameters()]) for each in (ours, whole))
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=0)
