from itertools import chain
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, one_hot

from ppl_models.infer.precision import sampling_gradients
from ppl_models.text.decoders import cross_entropy as chunked


def values_and_gradients(function, leaves, upstream):
    values = function()
    twice = (torch.autograd.grad(values, leaves, upstream.to(values), True) for _ in range(2))
    return [values, *chain.from_iterable(twice)]


@given(
    positions=st.integers(1, 20),
    chunk=st.integers(1, 100),
    kept=st.integers(0, 1500),
    cap=st.sampled_from([None, 2.0]),
    with_bias=st.booleans(),
    frozen=st.booleans(),
    with_added=st.booleans(),
    even=st.booleans(),
)
@settings(max_examples=200)
def test_matches_torch_however_it_is_chunked(
    positions, chunk, kept, cap, with_bias, frozen, with_added, even
):
    def leaf(*shape, trains=True):
        return torch.randn(shape, dtype=torch.float64, requires_grad=trains)

    states, weight = leaf(positions, 5), leaf(11, 5, trains=not frozen)
    bias = leaf(11) if with_bias else None
    ids = torch.tensor([7, 2, 9, 2])
    added = chunked.Added(leaf(positions, 3), leaf(4, 3), ids) if with_added else None
    targets = torch.randint(11, [positions])
    upstream = torch.randn(1 if even else positions).expand(positions)
    every = (states, weight, bias, *(added or ()))
    leaves = [each for each in every if each is not None and each.requires_grad]

    def plain():
        logits = states @ weight.T + (bias if with_bias else 0)
        if with_added:
            logits = logits + added.vectors @ added.table.T @ one_hot(ids, 11).double()
        logits = logits if cap is None else cap * (logits / cap).tanh()
        return -cross_entropy(logits, targets, reduction="none")

    with patch.multiple(chunked, CHUNK_LOGITS=chunk, KEPT_BYTES={"cpu": kept}):
        ours = values_and_gradients(
            lambda: chunked.target_log_probs(states, weight, bias, targets, cap, added),
            leaves,
            upstream,
        )
    torch.testing.assert_close(ours, values_and_gradients(plain, leaves, upstream))


def test_bfloat16_stays_close_where_all_logits_are_far_from_zero():
    states, weight = torch.randn(200, 16), torch.randn(300, 16) / 4
    states[:, 0], weight[:, 0] = -200.0, 1.0
    leaves, targets = [states.requires_grad_(), weight.requires_grad_()], torch.arange(200)
    before = weight.detach().clone()

    def ours():
        with torch.autocast("cpu", torch.bfloat16):
            return chunked.target_log_probs(states, weight, None, targets)

    def exact():
        return -cross_entropy(states @ weight.T, targets, reduction="none")

    got, wanted = (values_and_gradients(f, leaves, torch.ones(200)) for f in (ours, exact))
    for one, other in zip(got, wanted, strict=True):
        assert one.dtype == torch.float32
        assert 0 < (one - other).norm() < 0.02 * other.norm()
    assert torch.equal(weight, before)


def test_what_is_kept_for_the_backward_pass_is_bounded():
    states, weight = torch.randn(1000, 2, requires_grad=True), torch.randn(500, 2)
    targets = torch.zeros(1000, dtype=torch.long)
    with patch.multiple(chunked, CHUNK_LOGITS=5000, KEPT_BYTES={"cpu": 40_000}):
        result = chunked.target_log_probs(states, weight.requires_grad_(), None, targets)
    assert sum(t.nbytes for t in result.grad_fn.saved_tensors if t is not None) <= 70_000


@pytest.mark.parametrize(("even", "trains", "passes"), [(1, 1, 10), (0, 0, 10), (0, 1, 18)])
def test_logits_are_computed_again_only_for_weights_under_an_uneven_loss(even, trains, passes):
    states = torch.randn(100, 2, requires_grad=True)
    weight, targets = torch.randn(50, 2, requires_grad=bool(trains)), torch.arange(100) // 2
    with (
        patch.multiple(chunked, CHUNK_LOGITS=500, KEPT_BYTES={"cpu": 4000}),
        patch.object(chunked.functional, "linear", wraps=chunked.functional.linear) as linear,
    ):
        upstream = torch.ones(100) if even else torch.rand(100)
        chunked.target_log_probs(states, weight, None, targets).backward(upstream)
    assert linear.call_count == passes


def test_under_a_frozen_output_layer_only_the_added_columns_are_kept():
    states, weight, targets = torch.randn(100, 2), torch.randn(50, 2), torch.arange(100) // 2
    table = torch.randn(10, 3, requires_grad=True)
    added = chunked.Added(torch.randn(100, 3), table, torch.arange(10))
    with (
        patch.multiple(chunked, CHUNK_LOGITS=500, KEPT_BYTES={"cpu": 4000}),
        patch.object(chunked.functional, "linear", wraps=chunked.functional.linear) as linear,
    ):
        scores = chunked.target_log_probs(states, weight, None, targets, added=added)
        scores.backward(torch.rand(100))
    assert linear.call_count == 10


def test_sampled_columns_give_the_exact_value_and_an_unbiased_gradient(monkeypatch):
    monkeypatch.setattr("ppl_models.text.decoders.cross_entropy._SURE_COLUMNS", 8)
    monkeypatch.setattr("ppl_models.text.decoders.cross_entropy.CHUNK_LOGITS", 600)
    shapes = [(5, 4), (5, 2), (100, 4), (30, 2), (100,)]
    states, vectors, weight, table, bias = leaves = [
        torch.randn(s, requires_grad=True) for s in shapes
    ]
    ids, targets, upstream = torch.randperm(100)[:30], torch.randint(100, [5]), torch.randn(5)
    logits = (states @ weight.T + bias).index_add(1, ids, vectors @ table.T)
    wanted = logits.log_softmax(-1)[range(5), targets]
    exact, drawn = (
        torch.cat([g.flatten() for g in torch.autograd.grad(wanted, leaves, upstream)]),
        [],
    )
    for _ in range(400):
        with sampling_gradients():
            added = chunked.Added(vectors, table, ids)
            found = chunked.target_log_probs(states, weight, bias, targets, added=added)
        drawn.append(torch.cat([g.flatten() for g in torch.autograd.grad(found, leaves, upstream)]))
    torch.testing.assert_close(found, wanted)
    one, mean = ((each - exact).norm() for each in (drawn[0], torch.stack(drawn).mean(0)))
    assert 0 < mean < one / 8  # the error of an unbiased mean of 400 is a twentieth
