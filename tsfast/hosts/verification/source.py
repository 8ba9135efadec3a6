"""Get the syntax tree of a loaded function, and check that it matches the function's bytecode."""

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from tsfast.hosts.verification.errors import VerificationError

_IGNORED_OPCODES = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code` and every code object nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def _normalize_instruction(instruction: dis.Instruction) -> tuple[str, Any]:
    """Drop the details that depend on whether a notebook compiled the code one statement at a time."""
    ignores_argument = instruction.opcode in dis.hasjrel or isinstance(instruction.argval, CodeType)
    return instruction.opname.replace("METHOD", "ATTR"), None if ignores_argument else instruction.argval


def _get_instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [
        _normalize_instruction(instruction)
        for nested_code in iterate_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname not in _IGNORED_OPCODES
    ]


@functools.lru_cache(maxsize=16)
def _parse_functions(source: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, CodeType]]:
    """The syntax tree and bytecode of each function, by name and first line."""
    tree = ast.parse(source)
    module_code = compile(tree, "", "exec", dont_inherit=True)
    compiled = {(code.co_name, code.co_firstlineno): code for code in iterate_code_objects(module_code)}
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = {
        (node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node for node in definitions
    }
    return {key: (node, compiled[key]) for key, node in nodes.items() if key in compiled}


def get_syntax_tree(function: FunctionType) -> ast.FunctionDef:
    """The tree is cached, so callers must not modify it."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        node, compiled = _parse_functions(source)[code.co_name, code.co_firstlineno]
    except (KeyError, SyntaxError):
        raise VerificationError(f"the source of {code.co_qualname} is not available") from None
    if _get_instructions(compiled) != _get_instructions(code):
        raise VerificationError(f"the source of {code.co_qualname} has changed since it was imported")
    return node
