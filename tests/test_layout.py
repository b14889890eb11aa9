import ast
import configparser
import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
ORDER = "ops layers models tasks zoo data inference evaluation training tuning serving".split()  # noqa: SIM905
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
PYTHONS = list(SpecifierSet(SETUP["options"]["python_requires"]).filter(f"3.{minor}" for minor in range(30)))


def imported_names(path):
    """Each as a list of the parts between its dots."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


def imported_folders(path):
    return (parts[1] for parts in imported_names(path) if parts[0] == "keras_condnets" and {*parts[1:2]} & {*ORDER})


def test_a_folder_imports_only_those_above_it():
    edges = {
        (folder, other)
        for folder in ORDER
        for path in (ROOT / "keras_condnets" / folder).rglob("*.py")
        for other in imported_folders(path)
    }
    assert ("layers", "ops") in edges
    assert [(folder, other) for folder, other in edges if ORDER.index(other) > ORDER.index(folder)] == []


def test_every_package_is_listed_for_the_wheel():
    sources = [*ROOT.glob("keras_condnets/**/__init__.py"), *ROOT.glob("keras_condnets_cli/**/__init__.py")]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in sources}
    assert set(SETUP["options"]["packages"].split()) == found | {"keras_condnets_zoo"}


def test_no_module_imports_a_private_name_of_another_library():
    """`runtime._private` looks such names up when they are needed, with a fallback."""
    private = re.compile(r"(?!keras_condnets)(.*\._(?!_)|keras\.src|tensorflow\.(python|core))")
    paths = ROOT.glob("keras_condnets*/**/*.py")
    found = {name for path in paths for name in map(".".join, imported_names(path)) if private.match(name)}
    assert found == set()


def test_no_two_classes_share_a_name():
    modules = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("keras_condnets*/**/*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_scripts_import_only_names_that_exist():
    scripts = [path for pattern in ("benchmarks/*.py", "docs/*.py", "tuning/*/*.py") for path in ROOT.glob(pattern)]
    names = {".".join(parts) for path in scripts for parts in imported_names(path) if parts[0] == "keras_condnets"}
    assert "keras_condnets.layers.NeighborhoodSimilarity" in names
    for name in names:
        pkgutil.resolve_name(name)


def requirements(*texts):
    lines = (line.partition("#")[0].strip() for text in texts for line in text.splitlines())
    return [Requirement(line) for line in lines if line]


@pytest.mark.parametrize("lock", ["main", "tf215"])
def test_the_lock_is_in_step_with_its_requirements(lock):
    text, sources = (ROOT / f"locks/{lock}.txt").read_text(), [(ROOT / "locks/tf215.in").read_text()]
    if lock == "main":
        sources = [SETUP["options"]["install_requires"], *SETUP["options.extras_require"].values()]
        sources.append((ROOT / "locks/tools.in").read_text())
    wanted, pins = requirements(*sources), requirements(text)
    blocks = re.findall(r"^([\w-]+)==.*\n((?: +#.*\n)+)", text, re.MULTILINE)
    direct = {name for name, origins in blocks if re.search(r"setup\.cfg|-r locks/", origins)}
    assert direct == {canonicalize_name(requirement.name) for requirement in wanted}, "run: make lock"
    for python in PYTHONS:
        applying = (pin for pin in pins if not pin.marker or pin.marker.evaluate({"python_full_version": python}))
        versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in applying}
        assert [r for r in wanted if versions[canonicalize_name(r.name)] not in r.specifier] == [], "run: make lock"
    assert not re.search(r"://|^-|\s/", text, re.MULTILINE), "a lock names no host and no absolute path"


def test_the_package_needs_the_python_that_make_uses():
    assert (ROOT / ".python-version").read_text().split() == PYTHONS
