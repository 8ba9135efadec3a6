"""Imports point downwards only, with no cycles inside a directory either."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_compat", "backends", "ops", "cuda_graphs", "nn", "hosts", "models", "testing", "forecasting", "benchmarking",
    "cli",
]  # fmt: skip
BACKEND_PACKAGES = ("tsfast.backends.", "tsfast_kernels")
# What all backends and their callers share.
BACKEND_UTILITIES = ("tsfast.backends.derivatives", "tsfast.backends.reference.precision")


def get_module_name(path):
    parts = path.relative_to(ROOT / "kernels" if path.is_relative_to(ROOT / "kernels") else ROOT).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {
    get_module_name(path): path for directory in ("tsfast", "kernels") for path in (ROOT / directory).rglob("*.py")
}


def list_imports(name):
    path = MODULES[name]
    package = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    imports = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join(filter(None, [*base, node.module]))
            imports |= {
                f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source for alias in node.names
            }
    return imports & MODULES.keys()


IMPORTS = {name: list_imports(name) for name in MODULES}


def list_layer_imports(layer):
    return {
        (name, imported) for name in MODULES if f"{name}.".startswith(f"tsfast.{layer}.") for imported in IMPORTS[name]
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_downwards(layer):
    higher_layers = tuple(f"tsfast.{other}." for other in LAYERS[LAYERS.index(layer) + 1 :])
    assert {pair for pair in list_layer_imports(layer) if f"{pair[1]}.".startswith(higher_layers)} == set()


@pytest.mark.parametrize("layer", ["cuda_graphs", "nn", "hosts", "models", "forecasting"])
def test_only_ops_reaches_the_backends(layer):
    pairs = {pair for pair in list_layer_imports(layer) if pair[1].startswith(BACKEND_PACKAGES)}
    assert {pair for pair in pairs if pair[1] not in BACKEND_UTILITIES} == set()


def test_the_kernels_import_nothing_from_tsfast():
    imports = set().union(*(IMPORTS[name] for name in MODULES if name.startswith("tsfast_kernels")))
    assert {name.partition(".")[0] for name in imports} == {"tsfast_kernels"}


def test_there_are_no_import_cycles():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()
