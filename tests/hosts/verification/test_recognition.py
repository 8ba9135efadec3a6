"""Equivalent edits keep a copy recognised. Any other edit keeps its effect, even if it has none in a probe."""

import argparse
import functools
import inspect
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tsfast
from tests.hosts.copies import assert_same_call, create_module_pair, generate_heads, get_skip_reason, takes_fast_path
from tests.hosts.support import PACKAGED
from tsfast.testing.examples import Sizes

LINE = "\n        "
COUNT, SPECTRUM = "int(self.factor * math.log(length))", "res = q_fft * torch.conj(k_fft)"
SCALED, SET_FACTOR = "scores_top * scale", "self.factor = factor"

EQUIVALENT_EDITS = {
    "names": ("prob", "ProbAttention", "Renamed", "M_top", "chosen", "_prob_QK", "_score", "queries", "q"),
    "einsum": ("prob", "torch.matmul(attn, V)", "torch.einsum('bhus,bhsd->bhud', attn, V)"),
    "min for a conditional": ("prob", "u if u < L_Q else L_Q", "min(u, L_Q)"),
    "math for numpy": ("prob", "np.ceil(np.log(L_Q)).astype('int').item()", "math.ceil(math.log(L_Q))"),
    "log1p counts": ("prob", "np.log(", "np.log1p("),
    "the other layout": ("prob", "context.contiguous()", "context.transpose(2, 1).contiguous()"),
    "no tau or delta": ("prob", ", tau=None, delta=None", ""),
    "a default argument": ("auto", "attn_mask):", "attn_mask=None, n_vars=None):"),
    "no mask": ("auto", ", attn_mask):", "):"),
    "unpacked top-k": ("auto", "index = torch.topk(", "_, index = torch.topk(", "0), top_k, dim=-1)[1]", "0), top_k)"),
    "the exact inverse": ("auto", "irfft(res, dim=-1)", "irfft(res, n=L, dim=-1)"),
    "a bound that never binds": ("auto", COUNT, f"min(max({COUNT}, 1), length)"),
    "a flag that is off": ("auto", SPECTRUM, f"if VERBOSE: print(L){LINE}{SPECTRUM}"),
    "a check": ("auto", SPECTRUM, f"assert keys.shape == queries.shape, 'at most 512'{LINE}{SPECTRUM}"),
    "a map without a flag": ("auto", "self.output_attention = output_attention", "", "self.output_attention", "True"),
    "padding attributes": (
        "average",
        *("(self.kernel_size - 1) // 2", "self.reach"),
        *("self.kernel_size = kernel_size", "self.reach = kernel_size // 2"),
    ),
    "a functional pool": (
        "average",
        *("self.avg = ", "_ = "),
        *("self.avg(x.permute(0, 2, 1))", "F.avg_pool1d(x.mT, self.kernel_size, 1)"),
    ),
    "a test of a setting": ("average", "front = ", f"if type(self.kernel_size) == list: return None{LINE}front = "),
    "another child name": ("decomp", "self.MovingAvg", "self.smooth"),
    "reshape": ("wrapper", ".view(", ".reshape("),
    "a mask by position": ("layer", "attn_mask=attn_mask", "attn_mask"),
    "a later release": ("hf prob", "curr_cache", "store", "torch.bmm(", "torch.matmul("),
    "a later cache": ("hf dense", "curr_cache", "store"),
    "a later layer": ("hf layer", "residual + hidden_states", "hidden_states + residual"),
}
INPUTS = {
    "prob": lambda: generate_heads(97),
    "auto": lambda: generate_heads(97)[:3],
    "wrapper": lambda: [*torch.randn(3, 3, 97, 8), None],
    "hf layer": lambda: [torch.randn(3, 97, 8), None],
}


@pytest.mark.parametrize("edit", EQUIVALENT_EDITS.values(), ids=EQUIVALENT_EDITS)
def test_an_equivalent_edit_is_patched(create_edited, edit):
    stock, patched = create_module_pair(create_edited(*edit).eval())
    inputs = INPUTS.get(edit[0], lambda: [torch.randn(3, 97, 8)])()
    if edit[0] == "auto" and "attn_mask" in inspect.signature(stock.forward).parameters:
        inputs.append(None)
    assert_same_call((stock, patched), *inputs)
    assert takes_fast_path(patched, *inputs)


def test_a_copy_that_moves_to_cuda_is_patched_without_one(create_edited):
    assert tsfast.patch(create_edited("auto", ", device=values.device)", ").cuda()")).patched
    assert tsfast.patch(create_edited("auto", "device=values.device", "device='cuda:1'")).patched


@pytest.mark.parametrize(("device", "on_device"), [("Q.device", True), ("'cpu'", False)])
def test_the_sample_comes_from_the_hosts_generator(create_edited, device, on_device):
    _, patched = create_module_pair(create_edited("prob", "(L_Q, sample_k))", f"(L_Q, sample_k), device={device})"))
    assert patched.sample_on_device is on_device


OBSERVABLE_EDITS = {
    "the divisor": ("prob", "torch.div(Q_K_sample.sum(-1), L_K)", "Q_K_sample.mean(-1)"),
    "one count": ("prob", "np.log(L_Q)", "np.log1p(L_Q)"),
    "a helper class": ("prob", ".triu(1)", ".triu(2)"),
    "dropout": ("prob", "torch.matmul(attn, V)", "torch.matmul(self.dropout(attn), V)"),
    "training only": ("auto", "-int(index[i])", "int(index[i])"),
    "eval only": ("auto", "init_index + delay[:, i]", "init_index + 1 + delay[:, i]"),
    "gradients only": ("auto", "torch.softmax(weights,", "torch.softmax(weights.detach(),"),
    "a low cap": ("auto", COUNT, f"min({COUNT}, 4)"),
    "one channel": ("average", "return x", "return x.squeeze(-1)"),
    "the cache's contents": ("hf dense", ".update(key_states, value_states,", ".update(value_states, key_states,"),
    "the cache's flag": ("hf dense", "[self.layer_idx] = True", "[self.layer_idx] = False"),
    "the cache's layer": ("hf dense", "layers[self.layer_idx].keys", "layers[0].keys"),
    "attention dropout": ("hf prob", "p=self.dropout, training=self.training", "p=self.dropout, training=False"),
}


@pytest.mark.parametrize("edit", OBSERVABLE_EDITS.values(), ids=OBSERVABLE_EDITS)
def test_an_observable_edit_is_skipped_even_with_trust_probe(create_edited, edit):
    module = create_edited(*edit)
    if edit[0] == "hf dense":  # which is no operator, so `patch` only finds nothing
        with pytest.warns(tsfast.PatchWarning):
            assert "no probe matches" in tsfast.patch(module, trust_probe=True).skipped[""]
    else:
        assert "no probe matches" in get_skip_reason(module, trust_probe=True)


def insert_before_spectrum(line):
    return "auto", SPECTRUM, f"{line}{LINE}{SPECTRUM}"


# Each with a part of the reason that is given.
UNOBSERVABLE_EDITS = {
    "a clamp": ("`clamp`", "prob", SCALED, f"({SCALED}).clamp(-50, 50)"),
    "a clamp by max": ("torch.max", "prob", SCALED, f"torch.max({SCALED}, -L_K * torch.ones(1))"),
    "a clamp by mask": ("no probe", "prob", SCALED, f"({SCALED}).masked_fill(scores_top > L_K * L_Q, 0)"),
    "NaN hidden": ("`nan_to_num`", "auto", "V.contiguous()", "V.nan_to_num().contiguous()"),
    "an epsilon": ("1e-08", "prob", "math.sqrt(D)", "math.sqrt(D + 1e-8)"),
    "a cap": ("number 20", "auto", COUNT, f"min({COUNT}, 20)"),
    "a cap in a power": ("2 ** 4", "auto", COUNT, f"min({COUNT}, 2**4)"),
    "a cap from a size": ("same argument", "auto", COUNT, f"min({COUNT}, length * 2)"),
    "a cap in an attribute": (
        "`most`",
        "auto",
        COUNT,
        f"min({COUNT}, self.most)",
        SET_FACTOR,
        f"{SET_FACTOR}; self.most = 40",
    ),
    "a cap in a global": ("`LIMIT`", *insert_before_spectrum("values = values[:, :LIMIT]")),
    "a cap in a default": (
        "default",
        *insert_before_spectrum("values = values[:, :most]"),
        "attn_mask)",
        "attn_mask, most=512)",
    ),
    "a branch on a size": ("500", "auto", "if self.training:", "if self.training or L > 500:"),
    "a branch on two sizes": ("no probe", "auto", "if self.training:", "if self.training or B > L:"),
    "a branch through a flag": ("no probe", *insert_before_spectrum(f"wide = E > L{LINE}if wide: values = -values")),
    "a branch in a helper": (
        "no probe",
        "prob",
        "self._mask = ",
        f"self.few = L{LINE}if self.few < 3: return{LINE}self._mask = ",
    ),
    "a branch on the data": ("no probe", *insert_before_spectrum("if queries.max() > L * 4: values = -values")),
    "a branch on the dtype": ("no probe", "prob", SCALED, f"{SCALED} * (2 if keys.dtype != torch.float32 else 1)"),
    "a branch on the device": ("`is_cuda`", *insert_before_spectrum("if queries.is_cuda: values = -values")),
    "a loop that does not run": ("empty", *insert_before_spectrum("for _ in range(B // L): values = -values")),
    "the environment": ("`environ`", *insert_before_spectrum("if os.environ.get('FLIP'): values = -values")),
    "a counter": (
        "self.calls += 1",
        *insert_before_spectrum("self.calls += 1"),
        SET_FACTOR,
        f"{SET_FACTOR}; self.calls = 0",
    ),
    "a plain counter": (
        "stores",
        *insert_before_spectrum("self.n = self.n + 1"),
        SET_FACTOR,
        f"{SET_FACTOR}; self.n = 0",
    ),
    "a stored map": ("stores `last`", *insert_before_spectrum("self.last = q_fft")),
    "a stored size": ("`last`", *insert_before_spectrum("self.last = L")),
    "a global list": ("`SEEN`", *insert_before_spectrum("SEEN.append(q_fft)")),
    "a print": ("`print`", *insert_before_spectrum("print(L)")),
    "an exception handler": ("try", *insert_before_spectrum(f"try: pass{LINE}except MemoryError: pass")),
    "a keyword": ("kwargs.get", "hf prob", "* self.scaling", "* self.scaling * kwargs.get('gain', 1)"),
    "a second clamp": ("number -50", "hf layer", "return hidden_states", "return hidden_states.clamp(-50, 50)"),
    "dropout left out": ("no probe", "layer", "x + self.dropout(new_x)", "x + new_x"),
    "a norm twice": ("no probe", "layer", "self.norm1(x)", "self.norm1(self.norm1(x))"),
    "a fixed activation": ("`gelu`", "layer", "self.activation(", "F.gelu("),
    "a mask dropped": ("no probe", "layer", "attn_mask=attn_mask)", "attn_mask=None if attn_mask else attn_mask[0])"),
    "another rate": ("no probe", "hf layer", "p=self.activation_dropout", "p=self.dropout"),
}


@pytest.mark.parametrize("edit", UNOBSERVABLE_EDITS.values(), ids=UNOBSERVABLE_EDITS)
def test_an_edit_without_effect_on_small_inputs_is_skipped(create_edited, edit, capsys):
    assert edit[0] in get_skip_reason(create_edited(*edit[1:]))
    assert not capsys.readouterr().out


def test_trust_probe_skips_the_audit_and_survives_pickling(create_edited):
    _, patched = create_module_pair(create_edited("auto", COUNT, f"min({COUNT}, 20)"), trust_probe=True)
    assert type(pickle.loads(pickle.dumps(patched))) is type(patched)


def test_an_attribute_that_a_schedule_changes_keeps_its_effect(create_edited):
    modules = create_module_pair(
        create_edited("prob", SCALED, f"{SCALED} / self.heat", SET_FACTOR, f"{SET_FACTOR}; self.heat = 1.0")
    )
    inputs = generate_heads()
    before = assert_same_call(modules, *inputs)
    assert takes_fast_path(modules[1], *inputs)
    for module in modules:
        module.heat = 0.1
    assert not torch.allclose(assert_same_call(modules, *inputs)[0], before[0], atol=1e-2)


def test_a_setting_in_a_namespace_keeps_its_effect(create_edited):
    stock = create_edited(
        *insert_before_spectrum("if self.args.flip: values = -values"), "values.device", "self.args.device"
    )
    stock.args = argparse.Namespace(flip=False, device="cpu")
    modules, inputs = create_module_pair(stock), generate_heads()
    before = assert_same_call(modules, *inputs)
    assert takes_fast_path(modules[1], *inputs)
    for module in modules:
        module.args.flip = True
    torch.testing.assert_close(assert_same_call(modules, *inputs)[0], -before[0])


def test_a_copy_with_a_map_of_its_own_runs_its_code_while_the_map_is_on(create_edited):
    stock = create_edited("auto", "corr.permute(0, 3, 1, 2)", "corr.abs()")
    modules, inputs = create_module_pair(stock), generate_heads()
    assert takes_fast_path(modules[1], *inputs)
    for module in modules:
        module.output_attention = True
    assert assert_same_call(modules, *inputs)[1].min() >= 0
    assert "`abs`" in get_skip_reason(stock)


def test_a_learned_scale_keeps_its_gradient(create_edited):
    modules = create_module_pair(
        create_edited("prob", "self.scale = scale", "self.scale = nn.Parameter(torch.tensor(0.3))")
    )
    inputs = generate_heads()
    for module in modules:
        torch.manual_seed(1)
        module(*inputs)[0].square().sum().backward()
    assert modules[1].scale.grad == modules[0].scale.grad != 0


def test_a_global_flag_keeps_its_effect(create_edited):
    modules = create_module_pair(create_edited(*insert_before_spectrum("if VERBOSE: values = -values")))
    inputs = generate_heads()
    before = assert_same_call(modules, *inputs)
    sys.modules[type(modules[0]).__module__].VERBOSE = True
    torch.testing.assert_close(assert_same_call(modules, *inputs)[0], -before[0])


def test_a_size_that_the_host_stores_is_stored(create_edited):
    reach = "(self.kernel_size - 1) // 2"
    modules = create_module_pair(
        create_edited("average", reach, "self.reach", "front = ", f"self.reach = {reach}{LINE}front = ")
    )
    assert_same_call(modules, x := torch.randn(2, 9, 3))
    assert modules[1].reach == 2
    assert takes_fast_path(modules[1], x)


def test_an_attribute_that_the_host_ignores_stays_ignored(create_edited):
    modules = create_module_pair(create_edited("prob", "self.scale = scale", "", "self.scale or ", ""))
    for module in modules:
        module.scale = 3.0
    assert_same_call(modules, *generate_heads())


def test_masks_and_further_arguments_go_to_the_host(create_edited):
    modules = create_module_pair(
        create_edited(
            "auto",
            "attn_mask):",
            "attn_mask, gain=None):",
            SPECTRUM,
            f"{SPECTRUM}{LINE}if gain is not None: res = res * gain"
            f"{LINE}if attn_mask is not None: res = res * attn_mask",
        )
    )
    *inputs, _ = generate_heads()
    for mask, gain in ((None, None), (None, 3), (3, None)):
        assert_same_call(modules, *inputs, mask, gain=gain)
    for module in modules:
        with pytest.raises(TypeError, match="unknown"):
            module(*inputs, None, unknown=None)


def add_factors_before(line, scores):
    factors = "(1 if tau is None else tau[:, None, None]) + (0 if delta is None else delta[:, None, None])"
    return line, f"{scores} = {scores} * {factors}{LINE}{line}"


@pytest.mark.parametrize(
    ("edit", "length", "lags"),
    [
        (("prob", *add_factors_before("scale = self.scale or", "scores_top")), 41, 41),
        (
            (
                "auto",
                "attn_mask):",
                "attn_mask, tau=None, delta=None):",
                *add_factors_before("if self.training:", "corr"),
            ),
            41,
            40,
        ),
    ],
    ids=["prob", "auto"],
)
def test_tau_and_delta_take_the_fast_path(create_edited, edit, length, lags, backend, device):
    stock, patched = create_module_pair(create_edited(*edit))
    inputs = [
        x.to(device).requires_grad_()
        for x in (*generate_heads(length)[:3], torch.rand(3, 1) + 0.5, torch.randn(3, lags))
    ]
    actual = []
    for forward in (stock, lambda *args: patched.try_fast_forward(args, {})):
        torch.manual_seed(1)
        out, _ = forward(*inputs[:3], None, *inputs[3:])
        actual.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    torch.testing.assert_close(*actual, atol=1e-4, rtol=1e-4)


def test_an_even_window_may_pad_more_at_either_end(create_edited):
    for side in ("x[:, 0:1, :]", "x[:, -1:, :]"):
        edits = (f"{side}.repeat(1, (self.kernel_size - 1) // 2", f"{side}.repeat(1, self.kernel_size // 2")
        assert_same_call(create_module_pair(type(create_edited("decomp", *edits))(6)), torch.randn(2, 30, 3))


def test_a_subclass_is_traced_into_its_base(create_edited):
    base = type(create_edited("auto"))

    class Passes(base):
        def forward(self, queries, keys, values, attn_mask):
            return super().forward(queries, keys, values, attn_mask)

    class Doubles(base):
        def forward(self, queries, keys, values, attn_mask):
            return super().forward(queries, keys, 2 * values, attn_mask)

    assert_same_call(create_module_pair(Passes()), *generate_heads())
    assert "no probe matches" in get_skip_reason(Doubles())


def test_an_edited_child_keeps_its_parent_unpatched(create_edited):
    assert (
        get_skip_reason(create_edited("decomp", "x[:, 0:1, :]", "x[:, 1:2, :]")) == "its moving average is not patched"
    )


def test_code_that_was_replaced_before_patching_is_noticed(create_edited):
    instance = create_edited("prob")
    instance._prob_QK = lambda *arguments, **kwargs: None
    assert "replaced on the instance" in get_skip_reason(instance)
    module_class = type(instance)
    assert tsfast.patch(module_class()).patched
    original = module_class._get_initial_context
    module_class._get_initial_context = functools.wraps(original)(lambda self, v, length: 2 * original(self, v, length))
    assert get_skip_reason(module_class())


def test_a_source_that_changed_after_import_is_not_trusted(create_edited):
    module = create_edited("auto", "if self.training:", "if self.training or L > 500:")
    with open(inspect.getfile(type(module)), "r+") as file:
        source = file.read().replace(" or L > 500", "")
        file.seek(0)
        file.truncate(file.write(source))
    assert "changed since it was imported" in get_skip_reason(module)


def test_a_pickle_follows_the_hosts_code_as_it_is_now(create_edited, monkeypatch):
    _, module = create_module_pair(create_edited("auto"))
    stored, host_module = pickle.dumps(module), sys.modules[module.host_class.__module__]
    assert b"tsfast.hosts.patching" in stored and b"restore" in stored  # stored pickles need this name to stay
    monkeypatch.setattr(host_module, "AutoCorrelation", type(create_edited("auto", "tmp_corr", "weights2")))
    assert tsfast.is_patched(pickle.loads(stored))
    monkeypatch.setattr(
        host_module, "AutoCorrelation", changed := type(create_edited("auto", "-int(index[i])", "int(index[i])"))
    )
    with pytest.warns(tsfast.PatchWarning, match="loads unpatched"):
        assert type(pickle.loads(stored)) is changed


def test_an_unsupported_host_is_reported():
    class DSProbAttention(nn.Module):
        pass

    assert get_skip_reason(nn.Sequential(DSProbAttention()), "0") == "its host is not supported"


def test_nothing_to_patch_warns_and_a_non_module_raises():
    with pytest.warns(tsfast.PatchWarning, match="nothing to patch in Linear"):
        tsfast.patch(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        tsfast.patch([nn.Linear(2, 2)])


def test_an_even_window_fails_as_it_does_in_the_host():
    from neuralforecast.common._modules import SeriesDecomp

    decomp = SeriesDecomp(4)
    assert get_skip_reason(decomp)
    with pytest.raises(RuntimeError, match="must match the size"):
        decomp(torch.randn(1, 9, 2))


@pytest.mark.parametrize("name", ["neuralforecast-Informer", "transformers-Informer"])
def test_probing_has_no_side_effects(name):
    model, calls = PACKAGED[name](Sizes(dropout=0.1)).model.half(), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *arguments: calls.append(arguments))

    def get_state():
        tensors = [torch.get_rng_state(), *model.state_dict().values()]
        return [x.tolist() for x in tensors], random.getstate(), np.random.get_state()[1].tolist()

    before = get_state()
    with torch.inference_mode(), torch.autocast("cpu"), tsfast.use_backend("triton"):
        assert not tsfast.patch(model).skipped
    assert get_state() == before
    assert not calls
