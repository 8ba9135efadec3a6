"""Pickles and exported programs of earlier commits still load, and give the results that they gave then."""

from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tsfast
from tests.accuracy import assert_close

VERSIONS = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("*/results.pt"))


def parametrize_files(name):
    paths = [version / name for version in VERSIONS if (version / name).exists()]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


def load_results(path):
    """{name: (args, expected output)} for the fixture at `path`."""
    return torch.load(path.with_name("results.pt"))[path.stem]


def assert_stored_results(path, modules):
    for name, (args, expected) in load_results(path).items():
        torch.manual_seed(1)
        assert_close(tree_leaves(modules[name](*args))[0], expected, name)


@parametrize_files("own-modules.pt")
def test_pickled_models_give_their_results(path):
    assert_stored_results(path, torch.load(path, weights_only=False))


@pytest.mark.filterwarnings("error::tsfast.hosts.PatchWarning")
@pytest.mark.parametrize(
    "path",
    [path for version in VERSIONS for path in sorted(version.glob("*-modules.pt")) if path.stem != "own-modules"],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_pickled_host_modules_load_patched(path):
    modules = torch.load(path, weights_only=False)
    assert all(map(tsfast.is_patched, modules.values()))
    assert_stored_results(path, modules)


@parametrize_files("builder.pt")
def test_pickled_search_builder_builds_patched_models(path):
    assert tsfast.is_patched(torch.load(path, weights_only=False)(4, 24, hidden_size=4, n_head=2))


@parametrize_files("operators.pt2")
@pytest.mark.parametrize("backend", ["reference", "pytorch"], indirect=True)
def test_exported_program_gives_its_results(path, backend):
    if path.parent.name == "7ed5dea" and torch.__version__ < "2.13":
        pytest.skip("PyTorch does not load the programs of later versions")
    program = torch.export.load(path).module()
    for name, (args, expected) in load_results(path).items():
        assert_close(program(*args), expected, name)
