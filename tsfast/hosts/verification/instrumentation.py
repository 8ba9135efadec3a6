"""Rewrite a host's function so that every read, write, call and branch goes through a `Tracer`."""

import ast
import copy
import functools
import re
from types import CodeType, FunctionType
from typing import Any

from tsfast.hosts.verification.allowlist import is_small_number
from tsfast.hosts.verification.source import get_syntax_tree, iterate_code_objects

TRACER_NAME = "_tsfast_tracer"
_UNSUPPORTED_NODES = (ast.Try, ast.While, ast.Match, ast.Global, ast.Nonlocal, ast.ImportFrom, ast.Yield, ast.YieldFrom)
# Adapters fix the rank of their inputs and which optional arguments are None, so these tests may go one way only.
_NONE_TEST = re.compile(r"\w+ is (not )?None")
_RANK_TEST = re.compile(r"(\w+\.dim\(\)|\w+\.ndim|len\(\w+\.shape\)) \S+ \d")
_POSITIVE_TEST = re.compile(r"\w+ > 0")
_OVERFLOW_LIMIT = re.compile(r"torch\.finfo\([\w.]+\)\.max - \d+")


def _call_tracer(method: str, *arguments: Any) -> ast.Call:
    nodes = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in arguments]
    return ast.Call(ast.Attribute(ast.Name(TRACER_NAME, ast.Load()), method, ast.Load()), nodes, [])


def _is_numeric_literal(node: ast.AST) -> bool:
    """True for numbers and for arithmetic on them, such as 2**9."""
    return all(
        isinstance(child, ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop)
        or (isinstance(child, ast.Constant) and isinstance(child.value, int | float | complex))
        for child in ast.walk(node)
    )


class _Rewriter(ast.NodeTransformer):
    """A test is *constant* if it has one outcome in all calls that pass the guards. The others need branch coverage."""

    def __init__(self, code: CodeType, varied_attributes: frozenset[str] | None) -> None:
        self.code, self.varied_attributes = code, varied_attributes
        self.in_constant_test = False
        self.local_names = {
            name for nested in iterate_code_objects(code) for name in (*nested.co_varnames, *nested.co_cellvars)
        }

    def get_location(self, node: Any) -> ast.Call:
        description = f"`{ast.unparse(node)}` in {self.code.co_qualname}"
        return _call_tracer("create_location", description, node.lineno, node.col_offset)

    def reject_statement(self, node: ast.stmt) -> ast.stmt:
        return ast.Expr(_call_tracer("reject_code", f"`{ast.unparse(node).splitlines()[0]}`"))

    def reads_only_settings(self, test: ast.expr) -> bool:
        """True if `test` reads no local variable and no attribute that the probes vary. All else is guarded."""
        is_method = self.varied_attributes is not None
        for node in ast.walk(test):
            name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
            if isinstance(name, str) and name in (self.varied_attributes or ()):
                return False
            if isinstance(node, ast.Name) and node.id in self.local_names and not (is_method and node.id == "self"):
                return False
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("self."):
                return False
        return True

    def is_constant_test(self, test: ast.expr) -> bool:
        return self.in_constant_test or bool(_RANK_TEST.fullmatch(ast.unparse(test))) or self.reads_only_settings(test)

    def rewrite_constant_test(self, test: ast.expr) -> ast.expr:
        previous, self.in_constant_test = self.in_constant_test, True
        test = self.visit(test)
        self.in_constant_test = previous
        return test

    def rewrite_condition(self, test: ast.expr) -> ast.expr:
        if isinstance(test, ast.BoolOp):
            return ast.BoolOp(test.op, [*map(self.rewrite_condition, test.values)])
        if isinstance(test, ast.Compare) or (isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)):
            return self.visit(test)
        if self.is_constant_test(test):
            return self.rewrite_constant_test(test)
        method = "trace_variable_test" if isinstance(test, ast.Name) else "trace_test"
        return _call_tracer(method, self.get_location(test), self.visit(test))

    def visit(self, node: Any) -> Any:
        if isinstance(node, _UNSUPPORTED_NODES):
            return self.reject_statement(node) if isinstance(node, ast.stmt) else _call_tracer("reject_code", "`yield`")
        if isinstance(node, ast.expr) and _is_numeric_literal(node):
            source = ast.unparse(node)
            return node if is_small_number(eval(source, {})) else _call_tracer("reject_code", f"the number {source}")
        return super().visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if _OVERFLOW_LIMIT.fullmatch(ast.unparse(node)):  # the constant is a margin, which a probe compares
            return ast.BinOp(self.visit(node.left), node.op, node.right)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if self.is_constant_test(node):
            return self.generic_visit(node)
        location, source = self.get_location(node), ast.unparse(node)
        if len(node.ops) > 1:
            return _call_tracer("reject_code", f"`{source}`")
        if _NONE_TEST.fullmatch(source):
            operand = _call_tracer("trace_none_test", location, self.visit(node.left))
            return ast.Compare(operand, node.ops, node.comparators)
        method = "trace_positive_test" if _POSITIVE_TEST.fullmatch(source) else "trace_test"
        return _call_tracer(method, location, self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return ast.BoolOp(node.op, [*map(self.rewrite_condition, node.values[:-1]), self.visit(node.values[-1])])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        rewrite = self.rewrite_condition if isinstance(node.op, ast.Not) else self.visit
        return ast.UnaryOp(node.op, rewrite(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return ast.IfExp(self.rewrite_condition(node.test), self.visit(node.body), self.visit(node.orelse))

    def visit_If(self, node: ast.If) -> ast.AST:
        is_validation = len(node.body) == 1 and isinstance(node.body[0], ast.Raise)
        test = self.rewrite_constant_test(node.test) if is_validation else self.rewrite_condition(node.test)
        node.test = ast.Constant(True)  # a placeholder, so that the test is not rewritten twice
        self.generic_visit(node)
        node.test = test
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(self.rewrite_constant_test(node.test), None)

    def visit_For(self, node: ast.For) -> ast.AST:
        location = self.get_location(node.iter)
        self.generic_visit(node)
        node.iter = _call_tracer("trace_loop", location, node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        items = _call_tracer("trace_loop", self.get_location(node.iter), self.visit(node.iter))
        conditions = [*map(self.rewrite_condition, node.ifs)]
        return ast.comprehension(self.visit(node.target), items, conditions, node.is_async)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self.local_names else _call_tracer("load_name", node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            return _call_tracer("load_attribute", self.visit(node.value), node.attr)
        return ast.Attribute(_call_tracer("trace_store", self.visit(node.value), node.attr), node.attr, node.ctx)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        return self.reject_statement(node) if isinstance(node.target, ast.Attribute) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        location, source = self.get_location(node), ast.unparse(node)
        is_type_test = ast.unparse(node.func) == "isinstance" and not self.is_constant_test(node)
        if source == "super()":
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.code.co_varnames[0])]
        self.generic_visit(node)
        call = _call_tracer("trace_call", location, node.func, *node.args)
        call.keywords = node.keywords
        return _call_tracer("trace_test", location, call) if is_type_test else call


@functools.lru_cache(maxsize=256)
def _rewrite_code(function: FunctionType, code: CodeType, varied_attributes: frozenset[str] | None) -> CodeType:
    node, rewriter = copy.deepcopy(get_syntax_tree(function)), _Rewriter(code, varied_attributes)
    node.body, node.decorator_list = [*map(rewriter.visit, node.body)], []
    # Compiling from text avoids giving each new node a source position.
    module = compile(ast.unparse(ast.fix_missing_locations(node)), f"<audit of {code.co_qualname}>", "exec")
    return [item for item in module.co_consts if isinstance(item, CodeType) and item.co_name == code.co_name][-1]


def instrument_function(
    function: FunctionType, varied_attributes: frozenset[str] | None, tracer: object
) -> FunctionType:
    """An instrumented copy of `function`. `varied_attributes` is None unless it is a method of the probed module."""
    code = _rewrite_code(function, function.__code__, varied_attributes)
    instrumented = FunctionType(code, {TRACER_NAME: tracer}, None, function.__defaults__)
    instrumented.__kwdefaults__ = function.__kwdefaults__
    return instrumented
