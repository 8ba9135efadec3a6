import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tsfast import forecasting

PACKAGE = Path(forecasting.__file__).parent
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("[!_]*.py")}


def find_imports(path):
    pairs = re.findall(r"^from tsfast\.(forecasting[\w.]*) import (\w+)", path.read_text("utf-8"), re.MULTILINE)
    names = {name.removeprefix("forecasting.") for module, item in pairs for name in (module, f"{module}.{item}")}
    return names & MODULES.keys()


@pytest.mark.parametrize("depth", [1, 2], ids=["subpackages", "modules"])
def test_imports_have_no_cycle(depth):
    def get_node(name):
        return tuple(name.split(".")[:depth])

    graph = {}
    for name, path in MODULES.items():
        graph.setdefault(get_node(name), set()).update(set(map(get_node, find_imports(path))) - {get_node(name)})
    order = [node[0] for node in TopologicalSorter(graph).static_order()]
    assert order.index("io") < order.index("runs") < order.index("plots")
