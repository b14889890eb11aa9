"""`keras-condnets evaluate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import console, library, print_table, say

if TYPE_CHECKING:
    from keras_condnets.evaluation.report import Report, Summary


def evaluate(
    model: flags.Model,
    source: Annotated[str, typer.Argument(metavar="DATA", help="A manifest, folder, .npz file or TFDS name.")],
    out: flags.Out,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="test, validation, train or all. By default test rows, or else validation, or else all.",
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The score that ranks domains. By default the model's own.")
    ] = None,
    columns: flags.Columns = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a data option, as in data.ignore=9. No value removes it."),
    ] = None,
    examples: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many of the worst images the page shows.")
    ] = 12,
    overwrite: flags.Overwrite = False,
) -> None:
    """Score a model on labelled data, domain by domain."""
    wanted = flags.recipe_changes(None, None, None, None, columns, False, changes)
    with library():
        import keras_condnets as kc

        report = kc.evaluate(
            model, source, out, split=split, changes=wanted, metric=metric, examples=examples, overwrite=overwrite
        )
    _print(report)
    say(f"Wrote {out / 'report.html'} and {out / 'report.json'}.")


def _print(report: Report) -> None:
    from keras_condnets.evaluation.report import notes, percent, span, words

    metric, domains = report["metric"], report["domains"]
    others = [name for name in report["pooled"]["scores"] if name != metric]
    novel = ["Novelty", "Unfamiliar"] if report["pooled"]["novelty"] else []
    # In a narrow terminal, the rest is left to the files.
    others = others[: max(0, (console.width - 54) // 11 - len(novel))]

    def cells(summary: Summary) -> list[str]:
        scores, interval = summary["scores"], span(summary["intervals"][metric]) or "-"
        row = [f"{summary['examples']:,}", percent(scores[metric]), interval, *(percent(scores[x], x) for x in others)]
        if novelty := summary["novelty"]:
            return [*row, f"{novelty['median']:.2f}", f"{novelty['unfamiliar']:.0%}"]
        return row + ["-"] * len(novel)

    flags = {True: "seen", False: "unseen", None: ""}
    rows = [[name, flags[domain["seen"]], *cells(domain)] for name, domain in domains.items()]
    if len(domains) > 1:
        rows.append(["All images", "", *cells(report["pooled"])])
    print_table(["Domain", "", "Images", words(metric), "Interval", *map(words, others), *novel], rows, text_columns=2)
    if len(domains) > 1 and (worst := report["worst_domain"]):
        say(f"Worst domain: {worst}, with {words(metric)} {percent(domains[worst]['scores'][metric])}.")
    for subject, sentence in notes(report).items():
        say(f"{subject}: {sentence}")
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
