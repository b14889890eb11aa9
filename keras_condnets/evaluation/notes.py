"""The sentences that explain a report, for the terminal and the page alike."""

import json

from keras_condnets.evaluation.bootstrap import FEWEST_UNITS
from keras_condnets.evaluation.report import Report
from keras_condnets.evaluation.wording import percent, points, span, words

ENOUGH_UNITS = 20
_UNNAMED = "The data names none, so it is one domain, under its own name. --column domain=NAME chooses a column."


def notes(report: Report) -> dict[str, str]:
    """By subject: which rows were scored and how they were read, the gap, and the intervals."""
    carried = report["data"]["options_from_recipe"].items()
    options = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in carried)
    sentences = {
        "Rows": report["data"]["rule"],
        "Options": options and f"From the model's recipe: {options}.",
        "Domains": _UNNAMED if list(report["domains"]) == [report["data"]["name"]] else "",
        "Gap": _gap(report),
        "Intervals": _intervals(report),
    }
    return {subject: sentence for subject, sentence in sentences.items() if sentence}


def _gap(report: Report) -> str:
    gap, metric = report["gap"], words(report["metric"])
    if gap:
        within = f" ({span(gap['interval'], points)})" if gap["interval"] else ""
        return (
            f"{points(gap['value'])} points{within}: {metric} was {percent(gap['validation'])} on the run's validation "
            f"data, and is {percent(gap['unseen'])} on the domains that its card does not name as seen."
        )
    if report["model"]["validation"] is None:
        return "Unknown. Only a run folder or a zoo model has a card with its validation score and seen domains."
    seen = {domain["seen"] for domain in report["domains"].values()}
    if seen == {None}:
        return "Unknown, because the domains had other names when the model was trained."
    if seen == {True}:
        return "Unknown, because the model was trained on every one of these domains."
    return f"Unknown, because {metric} is undefined on the validation data or on the unseen domains."


def _intervals(report: Report) -> str:
    bootstrap, units = report["bootstrap"], report["pooled"]["units"]
    if not bootstrap["resamples"]:
        return ""
    unit = {"image": "images", "group": "groups"}.get(bootstrap["unit"], f"groups ({bootstrap['unit']})")
    if units < FEWEST_UNITS:
        return f"None, because they take {FEWEST_UNITS} {unit} and the data has {units}."
    sizes = [domain["units"] for domain in report["domains"].values()]
    sentences = [f"{bootstrap['level']:.0%}, from {bootstrap['resamples']:,} resamples of the {units:,} {unit}."]
    if bootstrap["unit"] == "image":
        sentences.append("If images share a patient or a place, name that column with --column group=NAME.")
    if min(sizes) < FEWEST_UNITS:
        sentences.append(f"A domain with fewer than {FEWEST_UNITS} has no interval.")
    if any(FEWEST_UNITS <= size < ENOUGH_UNITS for size in (units, *sizes)):
        sentences.append(f"With fewer than {ENOUGH_UNITS}, an interval tends to be too narrow.")
    return " ".join(sentences)
