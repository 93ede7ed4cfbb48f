from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from ppl_models.nets import cross_entropy as chunked


def values_and_gradients(function, leaves, upstream):
    values = function()
    return [values, *torch.autograd.grad(values, leaves, upstream.to(values))]


@given(
    positions=st.integers(1, 20),
    chunk=st.integers(1, 100),
    kept=st.integers(0, 1500),
    cap=st.sampled_from([None, 2.0]),
    with_bias=st.booleans(),
    frozen=st.booleans(),
    more=st.sampled_from([0, 3]),
)
def test_matches_torch_however_it_is_chunked(positions, chunk, kept, cap, with_bias, frozen, more):
    states = torch.randn(positions, 5 + more, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(11, 5, dtype=torch.float64, requires_grad=not frozen)
    bias = torch.randn(11, dtype=torch.float64, requires_grad=True) if with_bias else None
    blocks = [weight, torch.randn(11, more, dtype=torch.float64, requires_grad=True)][
        : 1 + bool(more)
    ]
    targets, upstream = torch.randint(11, [positions]), torch.randn(positions)
    leaves = [each for each in (states, *blocks, bias) if each is not None and each.requires_grad]

    def plain():
        logits = states @ torch.cat(blocks, 1).T + (bias if with_bias else 0)
        logits = logits if cap is None else cap * (logits / cap).tanh()
        return -cross_entropy(logits, targets, reduction="none")

    with patch.multiple(chunked, CHUNK_LOGITS=chunk, KEPT_BYTES=kept):
        ours = values_and_gradients(
            lambda: chunked.target_log_probs(states, blocks, bias, targets, cap), leaves, upstream
        )
    torch.testing.assert_close(ours, values_and_gradients(plain, leaves, upstream))


def test_bfloat16_stays_close_where_all_logits_are_far_from_zero():
    states, weight = torch.randn(200, 16), torch.randn(300, 16) / 4
    states[:, 0], weight[:, 0] = -200.0, 1.0
    leaves, targets = [states.requires_grad_(), weight.requires_grad_()], torch.arange(200)
    before = weight.detach().clone()

    def ours():
        with torch.autocast("cpu", torch.bfloat16):
            return chunked.target_log_probs(states, [weight], None, targets)

    def exact():
        return -cross_entropy(states @ weight.T, targets, reduction="none")

    got, wanted = (values_and_gradients(f, leaves, torch.ones(200)) for f in (ours, exact))
    for one, other in zip(got, wanted, strict=True):
        assert one.dtype == torch.float32
        assert 0 < (one - other).norm() < 0.02 * other.norm()
    assert torch.equal(weight, before)


def test_what_is_kept_for_the_backward_pass_is_bounded():
    states, weight = torch.randn(1000, 2, requires_grad=True), torch.randn(500, 2)
    with patch.multiple(chunked, CHUNK_LOGITS=5000, KEPT_BYTES=40_000):
        result = chunked.target_log_probs(
            states, [weight], None, torch.zeros(1000, dtype=torch.long)
        )
    assert sum(t.nbytes for t in result.grad_fn.saved_tensors if t is not None) <= 60_000
