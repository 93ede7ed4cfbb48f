"""How much work annealing spends on a document, which follows from what its model costs."""

from typing import NamedTuple

from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.stand_in import has_stand_in


class Effort(NamedTuple):
    chains: int  # unless the user sets their number
    rounds: int  # the most that a Gaussian's fit takes at a time
    pilots: int
    moves: int  # of the pilots, at each of their temperatures
    legs: int  # the most temperatures of the pilots
    temperatures: int  # the most of the chains
    variance: float  # of the log-weights, which the number of temperatures aims at


# A small model's cost is Python's overhead, so hundreds of chains cost little more than eight.
_SMALL = Effort(
    chains=256, rounds=12, pilots=512, moves=3, legs=100, temperatures=1000, variance=0.1
)
# Many documents together share that overhead, and each chain then counts. Most need no more.
FIRST_PASS = _SMALL._replace(chains=32, rounds=4, pilots=48, moves=1, legs=30, temperatures=20)
_LARGE = Effort(chains=32, rounds=3, pilots=32, moves=2, legs=30, temperatures=200, variance=0.3)
_ON_A_STAND_IN = _LARGE._replace(chains=8, moves=1)


def is_small(effort: Effort) -> bool:
    return effort == _SMALL


def effort_for(coordinates: Coordinates) -> Effort:
    if has_stand_in(coordinates.model, coordinates.batch):
        return _ON_A_STAND_IN
    return _SMALL if coordinates.runner.is_small else _LARGE
