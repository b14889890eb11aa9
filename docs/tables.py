"""Write the README's tables, results.md and papers.md from the records: python docs/tables.py"""

import json
import re
from pathlib import Path
from typing import Any

from papers import TABLES, Cell, Table

ROOT = Path(__file__).parents[1]
NSL_PAPER = "the NSL paper's Table 1, the mean of five runs, on all of SVHN's test images"
PUBLISHED = {
    "cifar10_nsl": ("the NSL paper's smaller network, without augmentation", {"cifar10": 79.1}),
    "digits_nsl": (NSL_PAPER, {"mnist": 99.2, "mnist_m": 88.3, "svhn_first_10000": 63.9}),
    "digits_plain": (NSL_PAPER, {"mnist": 99.2, "mnist_m": 57.6, "svhn_first_10000": 32.4}),
    "digits_robust": (
        "Pro-RandConv (CVPR 2023) as quoted by a reproduction: 4.55 M weights, 10,000 training images, "
        "all of SVHN's test set",
        {"mnist_m": 82.3, "svhn_first_10000": 69.7, "usps": 93.7},
    ),
    "mitosis_conditional": (
        "the best of Banerjee et al. (2025) on each set. They have 81.4 on all of AMi-Br's test split",
        {"AtNorM-Br": 77.9, "AtNorM-MD": 77.2},
    ),
    "vessels_nsl": (
        "from `bob.ip.binseg`: Little W-Net on DRIVE, and a U-Net of 25.8 M weights on the other two",
        {"DRIVE": 82.8, "STARE": 81.2, "CHASE_DB1": 75.2},
    ),
}
OTHER_RUNS = {"digits_robust": {"Trained on the first 10,000": "tuning/digits_robust_10000/card.json"}}
SHOWN = {"mitosis_conditional": "balanced_accuracy"}
"""The metric of the published figures, where the card ranks by another."""
POOLED = ("buildings_conditional",)
DEFAULT_RUNS = [
    # The benchmark, its recipe in tuning/default, the test domain, the metric and the published figure.
    ("Mitoses, to AtNorM-Br", "mitosis", "AtNorM-Br", "balanced_accuracy", "77.9"),
    ("Mitoses, to AtNorM-MD", "mitosis", "AtNorM-MD", "balanced_accuracy", "77.2"),
    ("Lymphocytes, BRCA-M2C to MoNuSAC", "til", "monusac", "auc", ""),
    ("PACS, to sketches", "pacs_sketch", "sketch", "accuracy", ""),
    ("PACS, to cartoons", "pacs_cartoon", "cartoon", "accuracy", ""),
    ("PACS, to paintings", "pacs_art_painting", "art_painting", "accuracy", ""),
    ("PACS, to photographs", "pacs_photo", "photo", "accuracy", ""),
    ("Buildings, to six other places", "aerial", "pooled", "iou", ""),
    ("Lungs, Shenzhen to Montgomery", "lungs", "montgomery", "dice", ""),
    ("Vessels, DRIVE to STARE", "vessels", "STARE", "dice", "81.2"),
    ("Hippocampus in MRI, other patients of one site", "hippocampus", "pooled", "dice", ""),
]

INTRODUCTION = """# Results

Generated from the cards and the studies' records by `python docs/tables.py`. Figures are percentages, on data that took
no part in training or in choosing the epoch and threshold.
[The papers' tables](papers.md) have a page of their own."""
DEFAULT = """## The default

What [`train`](training.md#the-default) gives when it is told only the data, the split and the pixel size. The recipes
are in [`tuning/default`](../tuning/default), and each run's card in its `results` folder."""
DEFAULT_METHOD = """\
- Each figure is from one run with one seed. Five variants of the default were scored on the mitoses, and one on each
  other test. The lymphocytes and sketches were run with weaker colour changes than the default has (0.4 for 0.6). The
  backbone was chosen knowing how prototypes scored on these same tests, so expect somewhat less on your data.
- Stock ResNet-50 is Keras's `fit` from ImageNet weights, for the same time and on the same batches
  (`tuning/default/baseline.py`). Its learning rate, 0.0005, was not tuned and may be too high: on PACS it gave
  only 79 on the validation images, so that run is not shown. On the mitoses it saw whole patches of 126 px, with which
  the default has 75.0 and 75.2. The other empty cells have not been run.
- Minutes are wall-clock for training and validation in float32, on two cores that other jobs shared at times.
- Published: the best of Banerjee et al. (2025) on each set of mitoses, and a U-Net of `bob.ip.binseg` on vessels. On
  PACS, a ResNet-50 has a mean of 85.5 over the four domains, and 88.1 with SWAD."""
ZOO = """## The zoo

Each figure is from one run with one seed. A twin is the same recipe without the method. Times are wall-clock, on a
machine that other jobs shared."""
PAPERS = """# The papers' tables, run again

Figures are percentages. Each cell has our mean and standard deviation over three seeds, and then the paper's figure in
brackets. Schedules are much shorter than the papers', and each table says what else differs. The verdicts are those of
[`compare`](compare.md#the-verdict). To run a study again:

```sh
keras-condnets compare tuning/nsl_mnist/study.toml --out tuning/nsl_mnist/results
```

[`tuning/full_size`](../tuning/full_size) has studies at the papers' own size, for those who hold Inria, TCGA-TILs or
the Cell Tracking Challenge. **They have not been run**, except for a few steps on made-up files."""


def read(path: str | Path) -> Any:
    return json.loads((ROOT / path).read_bytes())


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def bullets(facts: list[str | None]) -> str:
    return "\n".join(f"- {fact}" for fact in facts if fact)


def scores(record: Any, card: Any) -> dict[str, str]:
    """Of a card, or of its twin."""
    found = record["scores"] | ({"pooled": record["pooled_test"]} if card["name"] in POOLED else {})
    return {domain: f"{100 * figures[card['metric']]:.1f}" for domain, figures in found.items()}


def overview(cards: list[Any]) -> str:
    def row(card: Any) -> list[str]:
        own, twin = scores(card, card), scores(card["twin"], card) if "twin" in card else {}
        shown = ["pooled"] if "pooled" in own else own
        figures = ", ".join(f"{name} {own[name]}" + (f" ({twin[name]})" if twin else "") for name in shown)
        name = f"[`{card['name']}`](zoo/{card['name']})"
        return [name, card["task"], f"{card['parameters']:,}", f"{card['metric']}: {figures}"]

    return table(["Name", "Task", "Parameters", "Test scores in % (without the method)"], [*map(row, cards)])


def score_in(path: Path, domain: str, metric: str) -> str:
    """Empty if there is no such card."""
    if not path.exists():
        return ""
    card = read(path)
    return f"{100 * (card['scores'] | {'pooled': card['pooled_test']})[domain][metric]:.1f}"


def default() -> str:
    rows = []
    for title, run, domain, metric, published in DEFAULT_RUNS:
        if (path := ROOT / f"tuning/default/results/{run}.json").exists():
            own, stock = (score_in(card, domain, metric) for card in (path, path.parents[1] / "baselines" / path.name))
            minutes = read(path)["run"]["seconds"] / 60
            rows.append([title, metric.replace("_", " "), own, stock, published, f"{minutes:.0f}"])
    return table(["Unseen domain", "Metric", "Default", "Stock ResNet-50", "Published", "Minutes"], rows)


def entry(card: Any) -> str:
    name, about, run = card["name"], card["about"], card["run"]
    others = {"Twin": card.get("twin")} | {title: read(path) for title, path in OTHER_RUNS.get(name, {}).items()}
    records = {f"{name} ({card['metric']})": card, **others}
    columns = {title: scores(record, card) for title, record in records.items() if record}
    source, figures = PUBLISHED.get(name, ("", {}))
    if figures:
        columns["Published"] = {domain: f"{figure:.1f}" for domain, figure in figures.items()}
    rows = [[domain, *(column.get(domain, "") for column in columns.values())] for domain in scores(card, card)]
    facts = [
        about.get("notes"),
        source and f"Published figures: {source}.",
        f"Training took {run['seconds'] / 60:.0f} minutes on {run['hardware']}: "
        f"[recipe](../zoo/{name}/recipe.toml), [card](../zoo/{name}/README.md).",
    ]
    return f"### `{name}`\n\n{about['summary']}\n\n{table(['Test set', *columns], rows)}\n\n{bullets(facts)}"


def study(name: str) -> Any:
    return read(f"tuning/{name}/results/study.json")


def figure(cell: Cell | None) -> str:
    if cell is None:
        return ""
    published = "" if cell.published is None else f" ({cell.published:.1f})"
    arm = study(cell.study)["arms"][cell.arm]
    found = {"mean": arm["gap"]} if cell.part == "gap" else (arm["domains"] | arm)[cell.part]
    deviation = "" if found.get("deviation") is None else f" ± {100 * found['deviation']:.1f}"
    return f"{100 * found['mean']:.1f}{deviation}{published}"


def reproduction(paper: Table) -> str:
    rows = [[title, *map(figure, cells)] for title, cells in paper.rows.items()]
    facts: list[str | None] = [paper.finding, paper.differences]
    for name in dict.fromkeys(cell.study for cells in paper.rows.values() for cell in cells if cell):
        record = study(name)
        has_verdict = any(difference["interval"] for difference in record["differences"])
        verdict = f", on {', '.join(record['counted'])}: {record['verdict']}" if has_verdict else "."
        facts.append(f"[`{name}`](../tuning/{name}/study.toml){verdict}")
    return f"## {paper.title}\n\n{table(paper.columns, rows)}\n\n{bullets(facts)}"


def pages() -> dict[Path, str]:
    cards = [read(path) for path in sorted(ROOT.glob("zoo/*/card.json"))]
    cards = [card | {"metric": SHOWN.get(card["name"], card["metric"])} for card in cards]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for name, text in {"default": default(), "zoo": overview(cards)}.items():
        readme = re.sub(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", text + "\n", readme)
    sections = [INTRODUCTION, DEFAULT, default(), DEFAULT_METHOD, ZOO, *map(entry, cards)]
    made = {"results": sections, "papers": [PAPERS, *map(reproduction, TABLES)]}
    return {ROOT / "README.md": readme} | {ROOT / f"docs/{name}.md": "\n\n".join(x) + "\n" for name, x in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
