"""Imports point one way, and all of them go through the one installed name."""

import ast

from tests.cli import ROOT

# A package may import those of earlier rows, and none of its own row.
LAYERS = [
    ["interventions", "stats"],
    ["prereg", "provenance", "user_code"],
    ["conversation"],
    ["beds", "policies"],
    ["store"],
    ["client"],
    ["runner"],
    ["documents"],
    ["study", "audit", "servers"],
    ["report"],
    ["api", "commands"],
]
TOP_LEVEL = ("beds", "interventions", "prereg", "stats")


def modules():
    """Each module's name below `kvsplice`, with the names that it imports."""
    for folder in ("kvsplice", *TOP_LEVEL):
        for path in (ROOT / folder).rglob("*.py"):
            name = path.relative_to(ROOT / "kvsplice" if folder == "kvsplice" else ROOT).with_suffix("").parts
            imported = []
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    assert not node.level, path
                    imported += [(*node.module.split("."), alias.name) for alias in node.names]
                elif isinstance(node, ast.Import):
                    imported += [tuple(alias.name.split(".")) for alias in node.names]
            if name != ("__init__",):
                yield name, imported


def points_up(importer, imported, layers):
    rank = {package: index for index, row in enumerate(layers) for package in row}
    return importer != imported and rank.get(imported, len(layers)) >= rank.get(importer, len(layers) + 1)


def test_imports_point_down_the_layers():
    wrong = []
    for name, imported in modules():
        assert any(name[0] in row for row in LAYERS), f"{name[0]} has no layer"
        for root, *target in imported:
            if root in TOP_LEVEL or (root == "kvsplice" and points_up(name[0], target[0], LAYERS)):
                wrong.append((name, root, *target))
    assert wrong == []


def test_items_know_no_cells_and_neither_knows_a_bed():
    for name, imported in modules():
        inside = [target[2] for target in imported if target[:2] == ("kvsplice", "beds")]
        if name[0] == "beds" and name[1] in ("items", "core"):
            assert set(inside) <= {"items", name[1]}, name
