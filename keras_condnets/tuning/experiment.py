"""What searches and studies share: a recipe with a table of its own, and a folder that belongs to one of them."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
from rich.console import Console

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError
from keras_condnets.models import ARCHITECTURES
from keras_condnets.storage import sha256, write_json
from keras_condnets.training import Recipe
from keras_condnets.training.plan import Plan
from keras_condnets.training.recipe import expand
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import MODEL

FORMAT, IDENTITY, LOCK = 1, "identity.json", ".lock"


class Experiment(Recipe):
    """A recipe with one more table."""

    @property
    def recipe(self) -> Recipe:
        return Recipe.parse(self.model_dump(include=set(Recipe.model_fields), by_alias=True, exclude_none=True))


def is_watched(console: Console) -> bool:
    """Whether to show each model's progress. In a log, a line for each model is enough."""
    return console.is_terminal and not console.quiet


def source_domains(dataset: Dataset, plan: Plan) -> list[str]:
    """The domains that `plan` trains on, in the order of `dataset`."""
    trained = set(plan.splits.train.table["domain"])
    return [domain for domain in dataset.table["domain"].unique() if domain in trained]


def identity_of(recipe: Recipe, labelled: Sequence[Dataset], unlabelled: Dataset | None) -> dict[str, Any]:
    """All that decides the results of `recipe` on this data, by dotted key. Where the files lie makes no difference."""
    state = hashlib.sha256(b"" if unlabelled is None else unlabelled.fingerprint().encode())
    for part in labelled:
        metadata = pd.DataFrame(part.metadata(recipe.data.metadata))
        table = pd.concat([part.table[["domain", "split", "group", "pixel_size"]], metadata], axis=1)
        state.update((part.fingerprint() + table.to_csv(lineterminator="\n")).encode())
    found = recipe.choices(exclude={"about": True, "test": True, "data": {"source", "unlabelled"}})
    if (start := recipe.model.start) and start not in ARCHITECTURES:
        path = zoo.locate(expand(start))
        found["model.from"] = sha256(path / MODEL if path.is_dir() else path)
    return {"the data": state.hexdigest(), **found}


class Folder:
    """The output folder of a search or study. `products` names all that is written in it."""

    def __init__(self, path: PathLike, kind: str, identity: Mapping[str, Any], products: Sequence[str]) -> None:
        self.path, self.kind, self.products = Path(path).expanduser().absolute(), kind, products
        self.identity = {"format": FORMAT, "kind": kind, **identity}

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[Path]:
        """Keep the folder to this process, once it is known to be new, or to hold this same experiment."""
        recorded = self._recorded()
        if self.path.is_file() or (recorded.get("kind") != self.kind and any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} holds something that is not a {self.kind}. Choose a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / LOCK, blocking=False).acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is running the {self.kind} in {self.path}.") from None
        with held:
            if overwrite:
                for product in filter(Path.exists, (self.path / name for name in self.products)):
                    shutil.rmtree(product) if product.is_dir() else product.unlink()
            elif recorded:
                self.verify()
            write_json(self.path / IDENTITY, self.identity)
            yield self.path

    def verify(self) -> None:
        """Raise unless the folder holds this same experiment."""
        if not (recorded := self._recorded()):
            raise InputError(f"{self.path} holds no {self.kind}. Every machine must see the same output folder.")
        if differing := [key for key in self.identity | recorded if self.identity.get(key) != recorded.get(key)]:
            raise InputError(
                f"{self.path} holds a {self.kind} that differs from this one in {', '.join(differing)}. "
                "Choose another folder, or pass --overwrite to discard its results."
            )

    def _recorded(self) -> dict[str, Any]:
        path = self.path / IDENTITY
        return read_json(path) if path.exists() else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade keras-condnets.")
    return content
