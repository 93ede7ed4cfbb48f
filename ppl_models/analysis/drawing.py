"""What all plots share: their colours, axes and legends."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

# Okabe and Ito's colours. Each has its own marker and line too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS, LINES, GREY = "os^Dv<P", ("-", "--", ":", "-."), "#BBBBBB"


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only here, since it chooses a backend

    return pyplot.subplots(layout="constrained")[1]


def plain_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], **options: Any) -> None:
    """Whose names stay text, even with a dollar sign."""
    legend = ax.legend(handles, names, **options)
    for text in (*legend.get_texts(), legend.get_title()):
        text.set_parse_math(False)
