"""The Python blocks of each page run in order, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for name, page in PAGES.items()}
OPTIONAL_PACKAGES = ("neuralforecast", "transformers", "pandas")


def require_package(package):
    if find_spec(package) is None:  # importing it here would take seconds
        pytest.skip(f"needs {package}")


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(name, tmp_path):
    """In a process of their own, since examples change settings. The blocks' own assertions are the checks."""
    code = "\n".join(EXAMPLES[name])
    for package in OPTIONAL_PACKAGES:
        if package in code:
            require_package(package)
    (script := tmp_path / "examples.py").write_text(code, "utf-8")
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_demo_runs_through_the_kernels():
    require_package("neuralforecast")
    if int(pytest.importorskip("triton").__version__.split(".")[1]) < 7:
        pytest.skip("this Triton's interpreter does not work with current numpy")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "TSFAST_BACKEND": "triton"}
    table = subprocess.check_output([sys.executable, "-m", "tsfast", "demo"], cwd=ROOT, env=environment, text=True)
    rows = [line.split() for line in table.splitlines()[-2:]]
    assert [(row[0], row[-2]) for row in rows] == [("Informer", "triton"), ("Autoformer", "triton")]
    assert all(float(row[1]) < 1e-4 for row in rows)
