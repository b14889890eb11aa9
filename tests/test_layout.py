import ast
import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = "ops layers models tasks zoo data inference evaluation training tuning serving".split()  # noqa: SIM905


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                if parts[0] == "keras_condnets" and set(parts[1:2]) & set(ORDER):
                    yield parts[1]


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
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    sources = [*ROOT.glob("keras_condnets/**/__init__.py"), *ROOT.glob("keras_condnets_cli/**/__init__.py")]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in sources}
    assert set(config["options"]["packages"].split()) == found | {"keras_condnets_zoo"}
