"""Scores per domain, and plots of what a model's features make of domains.

Training imports this package for its tallies alone, so the rest, with its plotting libraries, loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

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

_HOMES = {
    **dict.fromkeys(("activation_heatmap", "feature_variability", "resemblance", "tsne"), "analysis"),
    **dict.fromkeys(("Activations", "activations"), "features"),
    "Report": "report",
    "evaluate": "job",
    "similarity_maps": "similarity",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
