"""Scores and their names, as people read them."""

from collections.abc import Callable, Sequence

_NAMES = {"auc": "AUC", "iou": "IoU", "dice": "Dice", "f_score": "F-score"}


def words(metric: str) -> str:
    return _NAMES.get(metric, metric.replace("_", " ").capitalize())


def percent(fraction: float | None) -> str:
    return "\N{EN DASH}" if fraction is None else f"{100 * fraction:.1f}"


def points(difference: float | None) -> str:
    """A difference of two scores, with its sign."""
    return percent(None) if difference is None else f"{100 * difference:+z.1f}".replace("-", "\N{MINUS SIGN}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(interval: Sequence[float] | None, number: Callable[[float], str] = percent) -> str:
    return " to ".join(map(number, interval or ()))
