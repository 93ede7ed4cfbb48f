"""Diagnostics of a run's latents, their plots, and the report. See docs/how-to/diagnostics.md."""

from ppl_models.analysis.bracket import bracket
from ppl_models.analysis.calibration import calibration
from ppl_models.analysis.collapse import collapse
from ppl_models.analysis.components import components
from ppl_models.analysis.contents import nearest, probe
from ppl_models.analysis.contrast import contrast
from ppl_models.analysis.dependence import dependence
from ppl_models.analysis.effects import effects
from ppl_models.analysis.guide_quality import guide_quality
from ppl_models.analysis.outliers import outliers
from ppl_models.analysis.plots import (
    plot_calibration,
    plot_components,
    plot_kl_by_dimension,
    plot_kl_by_position,
    plot_map,
    plot_noise,
    plot_path,
    plot_posterior,
    plot_training,
    plot_weights,
)
from ppl_models.analysis.report import report
from ppl_models.analysis.surprise import surprise
from ppl_models.analysis.topic_plots import plot_contrast, plot_effects, plot_shares
from ppl_models.analysis.topics import Topics, topics

__all__ = [
    "Topics",
    "bracket",
    "calibration",
    "collapse",
    "components",
    "contrast",
    "dependence",
    "effects",
    "guide_quality",
    "nearest",
    "outliers",
    "plot_calibration",
    "plot_components",
    "plot_contrast",
    "plot_effects",
    "plot_kl_by_dimension",
    "plot_kl_by_position",
    "plot_map",
    "plot_noise",
    "plot_path",
    "plot_posterior",
    "plot_shares",
    "plot_training",
    "plot_weights",
    "probe",
    "report",
    "surprise",
    "topics",
]
