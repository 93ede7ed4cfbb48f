import pyro
import pytest
import torch

from helpers import SMALL_GUIDE, batch_of, shake, stories
from ppl_models.guides import MeanField


@pytest.fixture(params=["bag", "scratch", "pretrained"])
def pair(request, make_pair, encoder):
    model, _ = make_pair()
    words = encoder if request.param == "pretrained" else request.param
    guide = MeanField(model, encoder=words, **SMALL_GUIDE)
    shake(guide)
    return model, guide


def means(model, guide, texts):
    nodes = pyro.poutine.trace(guide).get_trace(batch_of(model, texts)).nodes
    return nodes["z_t"]["fn"].mean, nodes["z"]["fn"].mean


def test_z_i_reads_its_own_sentence_and_z_t_all_of_them(pair):
    a, b, c = "A dog finds a boat.", " The cat paints the map.", " Her brother finds the map."
    z_t, z = means(*pair, [a + b + c, a + c + b, a + b + b])
    torch.testing.assert_close(z[0, [0, 1, 2]], z[1, [0, 2, 1]], atol=1e-5, rtol=0)
    assert (z[0, 2] - z[2, 2]).abs().max() > 1e-4
    assert (z_t[0] - z_t[2]).abs().max() > 1e-5
    sees_order = pair[1].options["encoder"] != "bag"
    assert ((z_t[0] - z_t[1]).abs().max() > 1e-5) == sees_order


def test_a_posterior_does_not_depend_on_its_batch(pair):
    texts = [*stories(40), "~" * 100]
    z_t, z = means(*pair, texts)
    for d in (0, 1, 2, 40):
        alone_t, alone = means(*pair, [texts[d]])
        torch.testing.assert_close(alone_t[0], z_t[d], atol=1e-4, rtol=0)
        torch.testing.assert_close(alone[0], z[d, : alone.shape[1]], atol=1e-4, rtol=0)


def test_the_end_of_a_sentence_longer_than_the_encoders_window_is_read(pair):
    _, z = means(*pair, ["~" * 60 + "cat", "~" * 60 + "dog"])
    assert (z[0] - z[1]).abs().max() > 1e-5


def test_it_shares_no_parameter_with_the_model(pair):
    model, guide = pair
    assert set(model.parameters()).isdisjoint(guide.parameters())
