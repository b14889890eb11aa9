"""Scores per domain, and plots of what a model's features make of domains.

Training imports this package for its tallies alone, so the rest, with its plotting libraries, loads on first use.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from keras_condnets.evaluation.analysis import activation_heatmap, feature_variability, resemblance, tsne
    from keras_condnets.evaluation.features import Activations, activations
    from keras_condnets.evaluation.job import evaluate
    from keras_condnets.evaluation.report import Report
    from keras_condnets.evaluation.similarity import similarity_maps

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
        "analysis": ["activation_heatmap", "feature_variability", "resemblance", "tsne"],
        "features": ["Activations", "activations"],
        "job": ["evaluate"],
        "report": ["Report"],
        "similarity": ["similarity_maps"],
    },
)
