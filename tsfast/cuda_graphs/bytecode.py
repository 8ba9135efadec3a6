"""Read from a function's bytecode which names it looks up, and whether it stores anything outside its locals."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"})
_NAME_LOOKUPS = ("getattr", "hasattr")


class Lookup(NamedTuple):
    """`root.attributes[0].attributes[1]...`. The scope `super` has the attribute of `super()` as its root."""

    scope: Literal["local", "global", "super"]
    root: str
    attributes: tuple[str, ...]


@dataclass
class CodeSummary:
    lookups: set[Lookup] = field(default_factory=set)
    unresolved_attributes: set[str] = field(default_factory=set)  # read from computed values
    stores: list[dis.Instruction] = field(default_factory=list)


def _get_loaded_variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Python 3.13 and later fuse two loads, or a store and a load, into one instruction."""
    name, variables = instruction.opname, instruction.argval
    if name == "LOAD_FAST_AND_CLEAR" or not ("LOAD_FAST" in name or name == "LOAD_DEREF"):
        return ()
    if not isinstance(variables, tuple):
        return (variables,)
    return variables[1:] if name.startswith("STORE") else variables


def _read_attributes(instructions: list[dis.Instruction], index: int) -> tuple[tuple[str, ...], int]:
    """The attributes that are loaded one after another from `index` on, and the index after them."""
    end = index
    while instructions[end].opname == "LOAD_ATTR" and not instructions[end].is_jump_target:
        end += 1
    return tuple(instruction.argval for instruction in instructions[index:end]), end


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    """Without argument prefixes, and without the NULL that Python 3.13 and later push before a call's arguments."""
    skipped = ("EXTENDED_ARG", "PUSH_NULL")
    return [item for item in dis.get_instructions(code) if item.opname not in skipped or item.is_jump_target]


@functools.cache
def summarize_code(code: CodeType) -> CodeSummary:
    """Nested functions and comprehensions are included."""
    summary, instructions, index = CodeSummary(), _list_instructions(code), 0
    name_lookup = None  # a `getattr` or `hasattr` whose first argument is next
    while index < len(instructions):
        instruction, index = instructions[index], index + 1
        opname, variables = instruction.opname, _get_loaded_variables(instruction)
        if opname == "LOAD_GLOBAL" and instruction.argval in _NAME_LOOKUPS and name_lookup is None:
            name_lookup = Lookup("global", instruction.argval, ())
            continue
        if (
            opname == "LOAD_GLOBAL"
            and instruction.argval == "super"
            and instructions[index + 2].opname == "LOAD_SUPER_ATTR"
        ):
            summary.lookups.add(Lookup("super", instructions[index + 2].argval, ()))
            index += 3
        elif variables or opname == "LOAD_GLOBAL":
            attributes, index = _read_attributes(instructions, index)
            if name_lookup and len(variables) < 2 and _is_last_constant_name(instructions, index):
                attributes, name_lookup = (*attributes, instructions[index].argval), None
            summary.lookups.update(Lookup("local", name, ()) for name in variables[:-1])
            root = variables[-1] if variables else instruction.argval
            summary.lookups.add(Lookup("local" if variables else "global", root, attributes))
        elif opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            summary.unresolved_attributes.add(instruction.argval)
        elif opname in _STORES or (
            opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in code.co_freevars
        ):
            summary.stores.append(instruction)
        if name_lookup:  # its name is computed, so the audit sees the built-in itself and rejects it
            summary.lookups.add(name_lookup)
            name_lookup = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = summarize_code(constant)
            summary.lookups |= nested.lookups
            summary.unresolved_attributes |= nested.unresolved_attributes
            summary.stores += nested.stores
    return summary


def _is_last_constant_name(instructions: list[dis.Instruction], index: int) -> bool:
    """Whether a string constant at `index` is a whole argument: the call, or a constant default, follows it."""
    if instructions[index].opname != "LOAD_CONST" or not isinstance(instructions[index].argval, str):
        return False
    has_default = instructions[index + 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
    return instructions[index + 1 + has_default].opname == "CALL"
