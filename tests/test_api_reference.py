"""docs/api.md gives the present signature of every public function, module and method."""

import inspect
import re
from pathlib import Path

import pytest

import tsfast

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8")
MODULES = {"tsfast": tsfast, "nn": tsfast.nn, "ops": tsfast.ops, "models": tsfast.models}
PUBLIC_METHODS = ("forward", "get_output_lengths", "components", "delays")


def format_signature(name, definition):
    """Without annotations and `self`, and with double quotes."""
    parameters = inspect.signature(definition).parameters.values()
    bare = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def list_signatures(prefix):
    module = MODULES[prefix]
    for name in module.__all__:
        definition = getattr(module, name)
        if inspect.isclass(definition) and issubclass(definition, Warning):
            continue
        if callable(definition):
            yield format_signature(f"{prefix}.{name}", definition)
        for method in PUBLIC_METHODS if inspect.isclass(definition) else ():
            if inspect.isfunction(vars(definition).get(method)):
                yield format_signature(f"{prefix}.{name}.{method}", getattr(definition, method))


@pytest.mark.parametrize("prefix", MODULES)
def test_documented_signatures_match_the_code(prefix):
    blocks = "\n".join(re.findall(r"```text\n(.*?)```", PAGE, re.S))
    documented = re.sub(r"\n +", " ", blocks).splitlines()  # a long signature continues on indented lines
    assert {line for line in documented if line.startswith(f"{prefix}.")} == set(list_signatures(prefix))
