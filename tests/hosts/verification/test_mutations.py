"""Mutate the real hosts' source, and require the patched module to equal the mutated one, patched or skipped."""

import ast
import copy
import inspect
import math
import sys
import types
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tsfast
from tests.hosts.copies import (
    HOSTS,
    assert_same_call,
    create_module_pair,
    generate_heads,
    get_skip_reason,
    takes_fast_path,
)

LINE = "\n        "
SPECTRUM = "res = q_fft * torch.conj(k_fft)"


def generate_inputs(host):
    series = [torch.randn(3, 14, 8) for _ in range(3)]
    return {
        "auto": generate_heads(14),
        "prob": generate_heads(14),
        "wrapper": [*series, None],
        "decoder": series[:2],
    }.get(host, series[:1])


def assert_same_gradients(stock, inputs):
    """Patch a copy of `stock`, and compare the output and all gradients. Returns the copy."""
    patched, results = copy.deepcopy(stock), []
    with warnings.catch_warnings(action="ignore", category=tsfast.PatchWarning):
        assert not tsfast.patch(patched).errors
    for module in (patched, stock):
        args = [None if x is None else x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        output = module(*args)
        output = output[0] if isinstance(output, tuple) else output
        sources = [x for x in (*args, *module.parameters()) if x is not None]
        loss = output.sin().sum() + 0 * args[0].sum()
        results.append([output, *torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)
    return patched


SCALE_EDITS = {
    "a None test of an alias": f"scale = self.scale{LINE}if scale is not None: q_fft = q_fft / scale",
    "a truth test of an alias": f"scale = self.scale{LINE}q_fft = q_fft / (scale or 1)",
    "a type test stored in a flag": f"flag = isinstance(self.scale, float){LINE}if flag: q_fft = q_fft / 2",
    "a direct test": "if self.scale is not None: q_fft = q_fft / self.scale",
}


@pytest.mark.parametrize("line", SCALE_EDITS.values(), ids=SCALE_EDITS)
def test_a_scale_that_the_probes_leave_at_none_takes_effect(create_edited, line):
    stock = create_edited("auto", SPECTRUM, f"{line}{LINE}{SPECTRUM}")
    modules = stock, assert_same_gradients(stock, inputs := generate_heads())
    for module in modules:
        module.scale = 3.0
    assert_same_call(modules, *inputs)
    assert "scale" in get_skip_reason(copy.deepcopy(stock))


def test_an_unused_scale_stays_fast_and_a_learned_one_trains(create_edited):
    stock = create_edited("auto", SPECTRUM, f"{SCALE_EDITS['a None test of an alias']}{LINE}{SPECTRUM}")
    assert takes_fast_path(create_module_pair(stock)[1], *generate_heads())
    stock.scale = nn.Parameter(torch.tensor(2.0))
    assert_same_gradients(stock, generate_heads())


def test_a_flag_that_the_probes_never_set_takes_effect(create_edited):
    stock = create_edited("auto", SPECTRUM, f"causal = self.mask_flag{LINE}if causal: values = -values{LINE}{SPECTRUM}")
    assert stock.mask_flag
    assert "`mask_flag`" in get_skip_reason(stock)


def test_an_attribute_that_one_branch_sees_only_as_none_takes_effect(create_edited):
    line = (
        f"scale = self.scale{LINE}if self.output_attention and self.mask_flag and scale is not None: values = -values"
    )
    stock = create_edited("prob", "queries = queries.transpose(2, 1)", f"{line}{LINE}queries = queries.transpose(2, 1)")
    stock.scale, stock.output_attention = 0.5, True
    assert_same_gradients(stock, generate_heads())


def test_a_child_that_is_set_to_none_is_skipped_as_in_the_host(create_edited):
    line = f"norm = self.norm1{LINE}y = x = x if norm is None else norm(x)"
    modules = create_module_pair(create_edited("layer", "y = x = self.norm1(x)", line))
    for module in modules:
        module.norm1 = None
    assert_same_call(modules, torch.randn(3, 14, 8))


HIDDEN = "self.dropout(self.activation(self.conv1(y.transpose(-1, 1))))"
LAYOUT_EDITS = {
    "stock": (),
    "channels last": (HIDDEN, "self.dropout(self.activation(self.conv1(y.mT).mT)).mT"),
    "flattened": ("self.dropout(new_x)", "self.dropout(new_x.flatten(0, 1)).view_as(x)"),
}
AXIS_DEPENDENT_CHILDREN = {"dropout": nn.Dropout1d(0.5), "activation": nn.Softmax(-1), "norm1": nn.Softmax(1)}


@pytest.mark.parametrize("edit", LAYOUT_EDITS.values(), ids=LAYOUT_EDITS)
def test_a_child_that_depends_on_the_axis_order_gets_the_hosts(create_edited, edit):
    stock, x = create_edited("layer", *edit), torch.randn(3, 14, 8)
    assert takes_fast_path(assert_same_gradients(stock, [x]), x)
    for name, child in AXIS_DEPENDENT_CHILDREN.items():
        modules = create_module_pair(copy.deepcopy(stock))
        for module in modules:
            setattr(module, name, child)
        assert_same_call(modules, x)
        assert edit or takes_fast_path(modules[1], x)


def test_a_gated_activation_gets_the_hosts_axis_order(create_edited):
    stock = create_edited("layer", *LAYOUT_EDITS["channels last"])
    stock.activation, stock.conv2 = nn.GLU(), nn.Conv1d(16, 8, 1)
    assert_same_gradients(stock, [torch.randn(3, 14, 8)])
    assert "`activation`" in get_skip_reason(stock)


DETACH_EDITS = {
    "cross-attention keys": ("decoder", "(x, cross, cross,", "(x, cross.detach(), cross,"),
    "self-attention keys": ("layer", "(x, x, x,", "(x, x.detach(), x,"),
    "the table's slice": ("table", ":x.size(1)]", ":x.size(1)].detach()"),
    "the table's result": ("embedding", "self.position_embedding(x)", "self.position_embedding(x).detach()"),
}


@pytest.mark.parametrize("edit", DETACH_EDITS.values(), ids=DETACH_EDITS)
def test_a_detach_takes_effect(create_edited, edit):
    stock, inputs = create_edited(*edit), generate_inputs(edit[0])
    if edit[0] in ("table", "embedding"):
        assert takes_fast_path(assert_same_gradients(stock, inputs), *inputs)  # while the table is a constant
        table = getattr(stock, "position_embedding", stock)
        table.pe = nn.Parameter(table.pe)
    assert_same_gradients(stock, inputs)


def test_a_detached_cache_entry_is_noticed(create_edited):
    with pytest.warns(tsfast.PatchWarning):
        report = tsfast.patch(create_edited("hf dense", "[self.layer_idx].keys", "[self.layer_idx].keys.detach()"))
    assert "results differ" in report.skipped[""]


def test_a_branch_on_the_layer_index_is_noticed(create_edited):
    line = f"index = self.layer_idx{LINE}hidden_states = hidden_states if index > 0 else -hidden_states"
    module = create_edited("hf prob", "is_cross_attention = ", f"{line}{LINE}is_cross_attention = ")
    assert "results differ" in get_skip_reason(module)


def test_rebound_globals_and_class_attributes_take_effect(create_edited, monkeypatch):
    edits = (
        "class AutoCorrelation(nn.Module):",
        "from torch import conj\nclass Options: pass\nclass AutoCorrelation(nn.Module):",
    )
    line = "res = q_fft * conj(k_fft) * getattr(Options, 'gain', 1)"
    modules, inputs = create_module_pair(create_edited("auto", *edits, SPECTRUM, line)), generate_heads()
    before, host_module = assert_same_call(modules, *inputs)[0], sys.modules[type(modules[0]).__module__]
    for owner, name, value in (
        (host_module, "conj", torch.clone),
        (host_module, "math", types.SimpleNamespace(log=math.log10)),
        (host_module, "range", lambda count: range(count - 1)),
        (host_module.Options, "gain", 3),
        (torch, "softmax", lambda x, dim: x.sigmoid()),
    ):
        with monkeypatch.context() as context:
            context.setattr(owner, name, value, raising=False)
            assert not torch.allclose(assert_same_call(modules, *inputs)[0], before, atol=1e-3), name
        assert takes_fast_path(modules[1], *inputs)
        assert any(pair[1] == name for pair in modules[1].get_guarded_values())


def list_mutation_sites(host):
    """The source of each tensor-valued assignment in the host's methods, with its target."""
    classes, _ = HOSTS[host]
    tree = ast.parse(inspect.getsource(classes[-1]))
    methods = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "forward"]
    return [
        (ast.unparse(node), target.id)
        for node in methods[0].body
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[-1], ast.Name)
        if isinstance(node.value, ast.Call | ast.BinOp) and "np." not in ast.unparse(node)
    ]


MUTATIONS = [
    "{x}.detach()",
    "{x} * 2",
    "{x}.flip(-1)",
    "{x}.clone()",
    "{x} if self.training else -{x}",
    "{x}.detach() if self.training else {x}",
    "{x} * 2 - {x}.detach()",
    "{x} if {x}.shape[0] != 3 else -{x}",
]


@settings(max_examples=16)
@given(st.data())
def test_any_mutation_of_an_intermediate_tensor_takes_effect(create_edited, data):
    host = data.draw(st.sampled_from(["auto", "prob", "wrapper", "layer", "decoder", "average"]))
    statement, variable = data.draw(st.sampled_from(list_mutation_sites(host)))
    mutation = data.draw(st.sampled_from(MUTATIONS)).format(x=variable)
    torch.manual_seed(0)
    stock = create_edited(host, f"{statement}\n", f"{statement}{LINE}{variable} = {mutation}\n")
    assert_same_gradients(stock.train(data.draw(st.booleans())), generate_inputs(host))
