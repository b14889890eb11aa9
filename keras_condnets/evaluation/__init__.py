"""Scores per domain, and plots of how a model's features depend on the domain.

Training imports this package only for scoring, so the rest, with its plotting libraries, loads on first use.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from keras_condnets.evaluation.analysis.activations import Activations, activations
    from keras_condnets.evaluation.analysis.plots import activation_heatmap, feature_variability, resemblance, tsne
    from keras_condnets.evaluation.analysis.similarity_maps import similarity_maps
    from keras_condnets.evaluation.evaluating import evaluate
    from keras_condnets.evaluation.report import Report

__all__ = [
    "Activations",
    "Report",
    "activation_heatmap",
    "activations",
    "evaluate",
    "feature_variability",
    "resemblance",
    "similarity_maps",
    "tsne",
]

__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "analysis.plots": ["activation_heatmap", "feature_variability", "resemblance", "tsne"],
        "analysis.activations": ["Activations", "activations"],
        "evaluating": ["evaluate"],
        "report": ["Report"],
        "analysis.similarity_maps": ["similarity_maps"],
    },
)
