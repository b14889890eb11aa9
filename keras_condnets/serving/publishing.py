"""Turning a run into an entry that others can load, with its card as a page of Markdown."""

import os
import re
import shutil
import tempfile
import zipfile
from importlib.resources import files
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Unpack

import jinja2
import tomli_w

from keras_condnets import zoo
from keras_condnets.config import dotted
from keras_condnets.errors import InputError, as_path, require_type, unknown
from keras_condnets.layers import Description
from keras_condnets.layers.described import SEEN
from keras_condnets.models.detaching import detach_backbone
from keras_condnets.storage import refuse_to_overwrite, sha256, staged, write_json, write_text
from keras_condnets.tasks import metrics
from keras_condnets.training import Recipe
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD, FORMAT, MODEL, RECIPE, About, Card, TwinRecord, verified_model
from keras_condnets.zoo.remote import without_credentials

_ROOT = r"~|[A-Za-z]:|\\\\[^\s\\]+|(?=/[^\s/]+/)"  # A home folder, a drive, a network share, or /
_PATH_IN_TEXT = re.compile(rf"""(?<![^\s("'=])(?:{_ROOT})(?:[/\\][^\s/\\]+)*[/\\](?=[^\s/])""")
"""The folders of an absolute path, up to its last name."""
README = "README.md"


def publish(
    run: PathLike,
    folder: PathLike,
    *,
    name: str | None = None,
    twin: PathLike | None = None,
    digests: bool = True,
    backbone: bool = True,
    overwrite: bool = False,
    **about: Unpack[About],
) -> Path:
    """Write a run's model, recipe and card into `folder`, with a readable `README.md`. Returns `folder`.

    ```python
    kc.serving.publish("runs/a", "entries/nuclei", terms="CC BY 4.0", limits="Fluorescence images only.")
    ```

    Nothing is uploaded. Logs stay behind, and local folders in the recipe become `$DATA`, `$DATA_2` and so on.

    Args:
        name: By default, that of `folder`.
        twin: A run of the same recipe without the method. The card sets its scores beside this run's.
        digests: Include the 64-bit digests of the images that the model has seen, so that `evaluate` can leave those
            images out. No image can be rebuilt from them, but whoever has an image can test whether it was used.
        backbone: Include a frozen or low-rank backbone's published weights. Without them the entry is far smaller, and
            `zoo.load` fetches them once.
        overwrite: Replace the entry's files in a folder that is not empty. Other files stay.
        **about: `summary`, `credit`, `terms`, `intended_use`, `limits` or `notes`, in place of the recipe's.
    """
    require_type("run", run, str | os.PathLike, "a run folder")
    require_type("twin", twin, str | os.PathLike | None, "a run folder")
    require_type("name", name, str | None, "text")
    for key, flag in {"digests": digests, "backbone": backbone, "overwrite": overwrite}.items():
        require_type(key, flag, bool, "True or False")
    for key, text in about.items():
        if key not in About.__annotations__:
            raise unknown("part of the card", key, About.__annotations__)
        require_type(key, text, str, "text")
    source, folder = zoo.locate(run), as_path("folder", folder).resolve()
    if not source.is_dir():
        raise InputError(f"Expected a run folder, which has the card and the recipe. {source} is a file.")
    if folder.is_file() or folder == source.resolve():
        raise InputError(f"Expected a folder for the entry, other than the run's own. Received: {folder}")
    refuse_to_overwrite(folder, overwrite=overwrite)
    model, card, recipe = verified_model(source), zoo.card(source), Recipe.read(source / RECIPE)

    card["name"], card["about"] = name or folder.name, card["about"] | about
    card["format"], recorded = FORMAT, card["data"].pop("digests_sha256", None)
    if digests and recorded and not (source / SEEN).exists():
        raise InputError(f"{source / SEEN} is missing. Restore it, or publish without digests (--no-digests).")
    if digests and (source / SEEN).exists():
        card["data"]["digests_sha256"] = sha256(source / SEEN)
    settings = recipe.tables() | {"about": card["about"]}
    recipes = [recipe]
    if twin is not None:
        recipes.append(Recipe.read(zoo.locate(twin) / RECIPE))
        card["twin"] = _twin_record(card, zoo.card(twin), *recipes)
    public = _public_locations(recipes)
    card["run"]["started_from"] = card["run"]["started_from"].partition("?")[0]
    card, settings = _without_paths(card, public), _without_paths(settings, public)

    def write(into: Path) -> None:
        with staged(into / MODEL) as draft, tempfile.TemporaryDirectory() as scratch:
            if not backbone:
                lighter, card["fetches"] = detach_backbone(zoo.load(model))
                lighter.save(Path(scratch, MODEL))
            _compress(model if backbone else Path(scratch, MODEL), draft, digests)
        if "digests_sha256" in card["data"]:
            with staged(into / SEEN) as draft:
                shutil.copyfile(source / SEEN, draft)
        else:
            (into / SEEN).unlink(missing_ok=True)
        write_text(into / RECIPE, f"# keras-condnets train {RECIPE} --out DIR\n\n{tomli_w.dumps(settings)}")
        card["sha256"] = {file: sha256(into / file) for file in (MODEL, RECIPE)}
        write_text(into / README, render_card(card["name"], Description(**card["description"]), card["channels"], card))
        write_json(into / CARD, card)

    if folder.exists():  # It may be a clone of the repository that the entry is pushed to.
        write(folder)
    else:
        with staged(folder) as draft:
            write(draft)
    return folder


def _compress(model: Path, target: Path, digests: bool) -> None:
    """Keras writes its zip archive uncompressed, and reads it either way."""
    with zipfile.ZipFile(model) as source, zipfile.ZipFile(target, "w") as packed:
        for member in source.infolist():
            if digests or PurePosixPath(member.filename).name != SEEN:
                packed.writestr(member, source.read(member), zipfile.ZIP_DEFLATED)


def _twin_record(card: Card, twin: Card, recipe: Recipe, twin_recipe: Recipe) -> TwinRecord:
    facts = [(one["data"]["fingerprint"], one["data"]["examples"], one["scores"].keys()) for one in (card, twin)]
    if facts[0] != facts[1]:
        raise InputError(f"{twin['name']} is no twin: it was trained or tested on other data.")
    own, other = (dotted(one.tables(exclude={"about"})) for one in (recipe, twin_recipe))
    changes = {key: other.get(key) for key in own | other if own.get(key) != other.get(key)}
    return TwinRecord(
        changes=changes, validation=twin["validation"], scores=twin["scores"], pooled_test=twin["pooled_test"]
    )


def _public_locations(recipes: list[Recipe]) -> dict[str, str]:
    """For each path and URL that the recipes read, what to show: a variable for its folder, or no credentials."""
    tables = [table for recipe in recipes for table in (recipe.data, recipe.data.unlabelled, *recipe.test) if table]
    locations = [*(table.source for table in tables), *(recipe.model.start for recipe in recipes)]
    public, folders = {}, dict[Any, int]()
    for location in filter(None, locations):
        path = PureWindowsPath(location) if PureWindowsPath(location).is_absolute() else PurePosixPath(location)
        if "://" in location:
            public[location] = without_credentials(location)
        elif path.is_absolute():
            number = folders.setdefault(path.parent, len(folders) + 1)
            public[location] = f"$DATA{'' if number == 1 else f'_{number}'}/{path.name}"
    return public


def _without_paths(content: Any, public: dict[str, str]) -> Any:
    """`content` with those locations replaced wherever they occur, and any other path cut down to its last name."""
    if isinstance(content, dict):
        return {
            _without_paths(key, public): value if key == "group_pattern" else _without_paths(value, public)
            for key, value in content.items()
        }
    if isinstance(content, list):
        return [_without_paths(item, public) for item in content]
    if not isinstance(content, str):
        return content
    if content in public:
        return public[content]
    for location, shown in public.items():
        content = re.sub(rf"(?<!\S){re.escape(location)}(?![\w/-])", shown.replace("\\", r"\\"), content)
    return _PATH_IN_TEXT.sub("", content)


def render_card(name: str, description: Description, channels: int, card: Card | None) -> str:
    """With no `card`, the page has only what the model says about itself."""
    environment = jinja2.Environment(
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["percent"] = lambda score, metric="": "n/a" if score is None else metrics.shown(score, metric)
    template = environment.from_string(files(__package__).joinpath("model_card.md").read_text(encoding="utf-8"))
    return template.render(name=name, model=description, channels=channels, card=card)


def _as_text(value: object) -> str:
    """One line in which nothing is markup, so that a class named `a|b` or `<img>` is shown as it is."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", line)
