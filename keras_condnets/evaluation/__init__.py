"""Scores per domain, and plots of how a model's features depend on the domain.

Training imports this package only for scoring, so the rest, with its plotting libraries, loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
