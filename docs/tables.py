"""Write the README's zoo table and docs/results.md from the cards: python docs/tables.py"""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
NSL_PAPER = "the NSL paper's Table 1, the mean of five runs, on all of SVHN's test images"
PUBLISHED = {
    "digits_nsl": (NSL_PAPER, {"mnist": 99.2, "mnist_m": 88.3, "svhn_first_10000": 63.9}),
    "digits_plain": (NSL_PAPER, {"mnist": 99.2, "mnist_m": 57.6, "svhn_first_10000": 32.4}),
    "digits_robust": (
        "Pro-RandConv (CVPR 2023) as quoted by a reproduction: 4.55 M weights, 10,000 training images, "
        "all of SVHN's test set",
        {"mnist_m": 82.3, "svhn_first_10000": 69.7, "usps": 93.7},
    ),
    "vessels_nsl": (
        "from `bob.ip.binseg`: Little W-Net on DRIVE, and a U-Net of 25.8 M weights on the other two",
        {"DRIVE": 82.8, "STARE": 81.2, "CHASE_DB1": 75.2},
    ),
}
TWINS = {"digits_nsl": ROOT / "zoo/digits_plain"}
INTRODUCTION = """# Results

Generated from the cards by `python docs/tables.py`. Each figure is a percentage from one run with one seed, on data
that took no part in training or in choosing the epoch and threshold. A twin is the same recipe without the method.
Times are wall-clock, on a machine that other jobs shared."""


def read(folder: Path) -> Any:
    return json.loads((folder / "card.json").read_bytes())


def score(card: Any, domain: str) -> str:
    return f"{100 * card['scores'][domain][card['metric']]:.1f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def overview(cards: list[Any]) -> str:
    rows = [
        [
            f"`{card['name']}`",
            card["task"],
            f"{card['parameters']:,}",
            card["data"]["name"],
            f"{card['metric']}: " + ", ".join(f"{domain} {score(card, domain)}" for domain in card["scores"]),
        ]
        for card in cards
    ]
    return table(["Name", "Task", "Weights", "Trained on", "Test scores (%)"], rows)


def section(card: Any) -> str:
    name, about, run = card["name"], card["about"], card["run"]
    columns = {f"{name} ({card['metric']})": {domain: score(card, domain) for domain in card["scores"]}}
    if (folder := TWINS.get(name, ROOT / "tuning/twins" / name)).exists():
        columns["Twin"] = {domain: score(read(folder), domain) for domain in card["scores"]}
    source, figures = PUBLISHED.get(name, ("", {}))
    if figures:
        columns["Published"] = {domain: f"{figure:.1f}" for domain, figure in figures.items()}
    rows = [[domain, *(column.get(domain, "") for column in columns.values())] for domain in card["scores"]]
    facts = [
        about.get("notes"),
        source and f"Published figures: {source}.",
        f"{run['selection_rule']} Training took {run['seconds'] / 60:.0f} minutes on {run['hardware']}: "
        f"[recipe](../zoo/{name}/recipe.toml), [card](../zoo/{name}/card.json).",
        f"Data: {about['credit']} {about['terms']}",
    ]
    bullets = "\n".join(f"- {fact}" for fact in facts if fact)
    return f"## `{name}`\n\n{about['summary']}\n\n{table(['Test set', *columns], rows)}\n\n{bullets}"


def pages() -> dict[Path, str]:
    cards = [read(path.parent) for path in sorted(ROOT.glob("zoo/*/card.json"))]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return {
        ROOT / "README.md": re.sub(r"(?s)(?<=<!-- zoo -->\n).*(?=<!-- /zoo -->)", overview(cards) + "\n", readme),
        ROOT / "docs/results.md": "\n\n".join([INTRODUCTION, *map(section, cards)]) + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
