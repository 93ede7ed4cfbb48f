"""What can be wrong with a guide."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ppl_models.errors import InputError

Kind = Literal[
    "missing",
    "extra",
    "shape",
    "plate",
    "support",
    "rsample",
    "mask",
    "density",
    "gradient",
    "nan",
    "documents",
    "padding",
    "dependency",
    "batch norm",
    "inverse",
]
# With these the guide still gives right numbers.
WARNINGS: set[Kind] = {"padding", "dependency", "batch norm", "inverse"}

TIED = (
    "If it has parameters for each document of one batch, it is tied to that batch: compute them "
    "from the document with a network, or index them by a number that each document carries."
)


class Fault(NamedTuple):
    kind: Kind
    message: str  # what is wrong, and the fix


class GuideError(InputError):
    """The `InputError` for a guide that would train badly or give wrong numbers.

    Args:
        faults: Each has a `kind`, and a `message` with the fix. They are kept as `faults`.

    Examples:
        >>> try:
        ...     ppl.check_guide(model, lambda batch: None, batch)
        ... except ppl.GuideError as error:
        ...     print([fault.kind for fault in error.faults])
        ['missing', 'missing']
    """

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults)
        self.faults = list(faults)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0].message
        lines = "".join(f"\n- {fault.message}" for fault in self.faults)
        return f"The guide has {len(self.faults)} faults:{lines}"
