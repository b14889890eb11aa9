"""The card: the record that lies beside every trained model as `card.json`."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

from keras_condnets.errors import InputError
from keras_condnets.layers.described import SEEN
from keras_condnets.storage import read_record, sha256

FORMAT = 2
"""Format 1 lacks the keys that are not required below, apart from `twin`."""
CARD, MODEL, RECIPE = "card.json", "model.keras", "recipe.toml"

type Scores = dict[str, float | None]
"""Fractions by metric name. `None` where the data leaves one undefined, such as AUC with a single class."""


class About(TypedDict, total=False):
    """What only the author can say. Written in the recipe, and copied to the card."""

    summary: str
    credit: str
    terms: str
    intended_use: str
    limits: str
    notes: str


class SplitRecord(TypedDict):
    hold_out: list[str]
    validation_share: float
    """The share that is drawn for validation, with `seed`, if no row is marked validation."""
    seed: int
    validation_trained_on: bool
    """Whether the starting weights were trained on the validation images, because no others were left."""
    test_left_out: dict[str, int]
    """By domain, the test images that are not scored because the starting weights had seen them."""


class SelectionRecord(TypedDict):
    rule: str
    """The recipe's `training.select`."""
    metric: str


class DataRecord(TypedDict):
    name: str
    fingerprint: str
    examples: dict[str, int]
    split_rule: str
    """In words, for people. Code reads `split`."""
    split: NotRequired[SplitRecord]
    digests_sha256: NotRequired[str]
    """The checksum of `seen_images.npy`, unless the entry was published without it."""
    seen_domains: list[str]
    """The domains that these weights, or those they started from, were trained on or adapted to."""


class RunRecord(TypedDict):
    seed: int
    started_from: str
    selection_rule: str
    selection: NotRequired[SelectionRecord]
    seconds: float
    hardware: str
    versions: dict[str, str]
    history: list[dict[str, float | None]]


class TwinRecord(TypedDict):
    """A run on the same data that shows what the method is worth."""

    changes: dict[str, Any]
    """Where its recipe differs, by dotted key. `None` stands for a key that it leaves out."""
    validation: Scores
    scores: dict[str, Scores]
    pooled_test: Scores


class AdaptationRecord(TypedDict):
    """How a model was adapted to unlabelled images. The card's `data` is still that of its labelled training."""

    parent: str
    parent_sha256: str | None
    """Of its file, if it had one."""
    adapted: bool
    """False if the parent's weights were kept."""
    verdict: str
    images: int
    """How many of those given were read for the sample."""
    steps: int
    unfamiliar: float | None
    """The share of the sample that was unfamiliar to the parent, if that knows its training data."""
    checks: dict[str, float]
    """The label-free measures on which the verdict rests."""
    notes: list[str]


class Card(TypedDict):
    format: int
    name: str
    about: About
    task: str
    channels: int
    parameters: int
    description: dict[str, Any]
    metric: str
    validation: Scores
    validation_by_domain: dict[str, Scores]
    scores: dict[str, Scores]
    """By test domain. None of it took part in training or selection."""
    pooled_test: Scores
    fetches: NotRequired[str]
    """The backbone whose weights the entry leaves out."""
    twin: NotRequired[TwinRecord]
    adaptation: NotRequired[AdaptationRecord]
    data: DataRecord
    run: RunRecord
    sha256: dict[str, str]


def read_card(folder: Path) -> Card:
    path = folder / CARD
    if not path.exists():
        raise InputError(f"{folder} is not a finished run or a zoo entry: it has no {CARD}.")
    return read_record(path, Card, FORMAT)


def checksums(card: Card) -> dict[str, str | None]:
    """The files that belong beside this card, and the SHA-256 that it gives for each."""
    digests = {SEEN: card["data"]["digests_sha256"]} if "digests_sha256" in card["data"] else {}
    return {file: card["sha256"].get(file) for file in (MODEL, RECIPE)} | digests


def verified_model(folder: Path) -> Path:
    """The model file of a run or zoo entry, once it is known to be the one that the card describes."""
    expected, path = read_card(folder)["sha256"].get(MODEL), folder / MODEL
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    if (found := sha256(path)) != expected:
        raise InputError(
            f"{path} is damaged or was replaced: its SHA-256 checksum is {found}, and its card says {expected}. "
            "Get a fresh copy or, if you changed it on purpose, load the .keras file instead of its folder."
        )
    return path
