"""TOML files of settings, with errors that say which key is wrong and what was probably meant."""

import reprlib
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import pydantic
import tomli_w

from keras_condnets.errors import InputError, naming, require_shallow, unknown
from keras_condnets.types import PathLike

MOST_DOTS = 2000
"""The limit for one line, since the TOML parser takes quadratic time in the parts of a dotted key."""
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


class Settings(pydantic.BaseModel):
    """A table of settings. It cannot change, and refuses keys that it does not know."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", populate_by_name=True, allow_inf_nan=False)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a TOML file. Paths in it are relative to the file."""
        with naming(path):
            text = Path(path).read_text(encoding="utf-8-sig")
            if any(line.count(".") > MOST_DOTS for line in text.split("\n")):
                raise RecursionError
            content = tomllib.loads(text)
        return cls.parse(content, origin=str(path), folder=Path(path).parent)

    @classmethod
    def parse(cls, content: Mapping[str, Any], origin: str = "the settings", folder: Path = Path()) -> Self:
        require_shallow(content, f"Problems in {origin}: tables or lists are")
        try:
            settings = cls.model_validate(content, context={"folder": folder})
        except pydantic.ValidationError as error:
            problems = "".join(f"\n  {_explain(cls, problem)}" for problem in error.errors())
            raise InputError(f"Problems in {origin}:{problems}") from None
        try:
            settings.tables()
        except ValueError as error:  # A table of free options takes any object.
            raise InputError(f"Problems in {origin}: expected only values that TOML can hold. {error}") from None
        return settings

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values at dotted keys: `recipe.updated({"model.neighborhood": 5})`."""
        content = self.model_dump(by_alias=True, exclude_none=True)
        for key, value in changes.items():
            if not isinstance(key, str) or not all(key.split(".")):
                raise InputError(f"Expected a key such as training.epochs. Received: {reprlib.repr(key)}")
            *tables, last = key.split(".")
            table = content
            for name in tables:
                if not isinstance(inner := table.get(name, {}), dict):
                    raise InputError(f"{key} cannot be set, because {name} is not a table. Set {name} as a whole.")
                table[name] = table = dict(inner)  # A copy, since it may be the value of an earlier key.
            table[last] = value
        return self.parse(content)

    def tables(self, **options: Any) -> dict[str, Any]:
        """As a file holds them. The `options` are pydantic's."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, **options)

    def choices(self, **options: Any) -> dict[str, Any]:
        """What differs from the defaults, by dotted key. It stays the same when a release adds a key."""
        return dotted(self.tables(exclude_defaults=True, **options))

    def to_toml(self) -> str:
        return tomli_w.dumps(self.tables())


def dotted(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with keys such as `model.neighborhood`."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
    return flat


def _explain(root: type[pydantic.BaseModel], problem: Mapping[str, Any]) -> str:
    *tables, key = problem["loc"] or ("",)
    where = ".".join(map(str, (*tables, key)))
    if problem["type"] == "missing":
        return f"{where} is missing."
    if problem["type"] != "extra_forbidden":
        received = "" if isinstance(problem["input"], Mapping) else f" Received: {_SHORT.repr(problem['input'])}"
        return f"{where}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}.{received}".lstrip(": ")
    keys = _keys(root)
    for table in tables:
        keys = _keys(keys[table]) if isinstance(table, str) else keys
    homes = [name for name, kind in _keys(root).items() if key in _keys(kind)]
    return f"{where}: this key belongs under [{homes[0]}]." if homes else f"{where}: {unknown('key', key, keys)}"


def _keys(kind: Any) -> dict[str, Any]:
    """The keys of a table and their types, looking through lists of tables and optional ones."""
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    nested = {key: value for argument in typing.get_args(kind) for key, value in _keys(argument).items()}
    return nested or dict(getattr(kind, "__annotations__", {}))
