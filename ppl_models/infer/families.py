"""Sites that differ only in a trailing number are the steps of one family: z_1 and z_2 are z."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache

from torch import Tensor

# `obs_mask` puts its own words after the user's name.
_NUMBERED = re.compile(r"(.*?[^\W_].*?)[_.\- ]?(\d+)(_observed|_unobserved)?")


@lru_cache(maxsize=2**14)
def stem_and_number(name: str) -> tuple[str, int]:
    """A name with no number is its own stem."""
    if (found := _NUMBERED.fullmatch(name)) is None:
        return name, 0
    return found[1] + (found[3] or ""), int(found[2])


def families_of(shapes: Mapping[str, object], known: Collection[str] = ()) -> dict[str, str]:
    """Each site's family, from the sites' shapes. A site with no siblings keeps its own name.

    Args:
        known: Names that are in use, such as the keys of `beta`. Each stays as it is, and takes in
            its members even if there is one alone, as in a batch of documents with one step.
    """
    members: dict[str, list[str]] = defaultdict(list)
    for name in shapes:
        members[name if name in known else stem_and_number(name)[0]].append(name)
    found = {name: name for name in shapes}
    for stem, names in members.items():
        are_alike = len(names) > 1 and len({shapes[name] for name in names}) == 1
        if stem not in shapes and (are_alike or stem in known):
            found |= dict.fromkeys(names, stem)
    return found


def family_among(known: Collection[str], name: str) -> str:
    """The known family that this site belongs to, or else its own name."""
    stem, _ = stem_and_number(name)
    return stem if name not in known and stem in known else name


def summed_by(families: Mapping[str, str], terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for name, term in terms.items():
        family = families.get(name, name)
        totals[family] = totals[family] + term if family in totals else term
    return totals
