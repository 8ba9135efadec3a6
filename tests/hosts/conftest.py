from functools import partial

import pytest


@pytest.fixture
def create_edited(tmp_path, monkeypatch):
    """`create_edited(host, old, new, old, new, ...)` is a module whose class has those replacements."""
    from tests.hosts.copies import create_edited_module  # which imports the hosts

    return partial(create_edited_module, tmp_path, monkeypatch)
