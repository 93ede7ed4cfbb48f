import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl_models.infer.schedules import KLController


@given(best=st.floats(0.05, 5), lag=st.floats(0.01, 1))
def test_rate_control_finds_the_beta_that_gives_the_rate(best, lag):
    """Here the KL follows, with a lag, a known function of beta."""
    control, kl = KLController({"z": 50}), 0.0
    for _ in range(3000):
        kl += lag * (50 * math.sqrt(best / control.betas()["z"]) - kl)
        control.observe({"z": kl})
    assert kl == pytest.approx(50, rel=1e-3)
    assert control.betas()["z"] == pytest.approx(best, rel=1e-2)


def test_weights_that_lost_the_rate_are_not_the_best():
    control = KLController({"z_t": 30, "z": 20})
    assert [control.cost(kl) for kl in (10, 50, 60)] == [90, 50, 60]
