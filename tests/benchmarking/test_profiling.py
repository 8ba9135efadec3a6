"""`tsfast.profile` and `tsfast profile`."""

import json
import sys
from collections import Counter

import pytest
import torch

import tsfast
from tests.cuda_graphs.cpu_driver import CpuDriver
from tsfast import cli
from tsfast.benchmarking import ProfileReport
from tsfast.benchmarking.op_profile import OpProfile, summarize_ops
from tsfast.benchmarking.trace import Trace
from tsfast.cuda_graphs import driver
from tsfast.testing.examples import Sizes, build_huggingface_example

SCRIPT = """
import sys, torch, tsfast
model = torch.nn.Sequential(torch.nn.Linear(4, 4), tsfast.nn.SeriesDecomp(5))
loss_function = torch.nn.MSELoss()
x = torch.randn(2, 30, 4)
with torch.no_grad():
    model.eval()(x)
for index in range(int(sys.argv[1])):
    try:
        loss_function(*model.train()(x)).backward()
    except Exception:
        print("caught")
    print("step", index)
"""


def create_event(category, name, start, duration, correlation=None):
    return {"cat": category, "name": name, "ts": start, "dur": duration, "args": {"correlation": correlation}}


def create_report(**fields):
    defaults = {"wall_seconds": 0.01, "skipped": {}, "replayed": {}, "not_replayed": {}}
    return ProfileReport("Model", "GPU", "triton", **defaults | fields)


@pytest.fixture
def run_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments, script=SCRIPT):
        (tmp_path / "train.py").write_text(script)
        return cli.main(["profile", *arguments.split()])

    return run


def test_a_kernel_belongs_to_the_op_that_launched_it_whenever_it_runs():
    events = [
        create_event("user_annotation", "tsfast::first", 0, 10),
        create_event("user_annotation", "tsfast::nested", 1, 5),
        create_event("user_annotation", "tsfast::second", 20, 10),
        create_event("gpu_user_annotation", "tsfast::first", 22, 100),
        *(create_event("cuda_driver", "cuLaunchKernel", start, 1, start) for start in (2, 8, 15, 21)),
        *(create_event("kernel", "kernel", 22 + 100 * i, 10**i, start) for i, start in enumerate((2, 8, 15, 21))),
    ]
    second, first = summarize_ops(Trace(events), Counter({"tsfast::first": 110}), 2e7, step_count=1, is_gpu=True)
    assert first == OpProfile("tsfast::first", 1, pytest.approx(11e-6), 110, pytest.approx(0.5))
    assert second == OpProfile("tsfast::second", 1, pytest.approx(1e-3), 0, None)


@pytest.mark.parametrize(("gpu_seconds", "expected"), [(0.009, "bound by the GPU"), (0.002, "bound by Python")])
def test_the_report_says_what_bounds_the_step(gpu_seconds, expected):
    assert expected in repr(create_report(gpu_seconds=gpu_seconds, launch_count=3))


def test_the_report_lists_modules_with_their_reasons():
    report = create_report(skipped={"a": "unknown code"}, not_replayed={"": "a hook", "b": "a hook"}, replayed={"c": 2})
    expected_lines = ["Replayed as CUDA graphs: c", "Not replayed: (model), b: a hook", "Not patched: a: unknown code"]
    assert repr(report).splitlines()[2:] == expected_lines


def test_profile_patches_a_copy_and_times_it_without_a_profiler():
    pytest.importorskip("transformers")
    example, calls = build_huggingface_example("Autoformer", Sizes(), encoder_layers=1, decoder_layers=1), []

    def step(model):
        calls.append((tsfast.is_patched(model), torch.autograd._profiler_enabled()))
        example.forecast(model, example.inputs).sum().backward()

    generator_state = torch.get_rng_state()
    report = tsfast.profile(example.model, step, warmup=1, steps=2)
    assert calls == [(True, False)] * 3 + [(True, True)] * 2
    assert not tsfast.is_patched(example.model) and torch.equal(torch.get_rng_state(), generator_state)
    assert any(op.name.endswith("_backward") for op in report.ops) and report.bound_by is None
    assert all(op.traffic_bytes > 0 and op.name in repr(report) for op in report.ops)


def test_a_step_that_raises_stops_the_profiler():
    def step(model):
        if torch.autograd._profiler_enabled():
            raise KeyError("from the step")

    with pytest.raises(KeyError, match="from the step"):
        tsfast.profile(tsfast.nn.SeriesDecomp(5), step)
    assert not torch.autograd._profiler_enabled()


def test_a_script_is_stopped_after_its_profiled_steps(run_profile, tmp_path, capsys):
    call_module = torch.nn.Module.__call__
    assert run_profile("--warmup 2 --steps 3 --trace trace.json train.py 100 --steps 50") == 0
    output = capsys.readouterr().out
    assert output.count("step ") == 2 + 3 + 3 + output.count("of step ") and "caught" not in output
    forward_row = next(line.split() for line in output.splitlines() if line.startswith("tsfast::decompose "))
    assert forward_row[1] == "1" and "Sequential on" in output
    names = [event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("tsfast::decompose") == 3 and torch.nn.Module.__call__ is call_module


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (SCRIPT, "called its model 12 times in one mode, but --warmup 5 and --steps 5 need 16"),
        ("import torch; torch.nn.Linear(1, 1)(torch.ones(1)); exit()", "called no module that tsfast has patched"),
    ],
    ids=["short", "unpatched"],
)
def test_a_script_with_too_few_steps_is_an_error(script, message, run_profile):
    with pytest.raises(SystemExit, match=message):
        run_profile("train.py 12", script)
    assert not torch.autograd._profiler_enabled()


def test_finding_the_steps_does_not_prevent_replay(run_profile, monkeypatch, capsys):
    monkeypatch.setitem(driver.DRIVER_CLASSES, "cpu", CpuDriver)
    script = """
import torch, tsfast
tsfast.use_backend("reference")
model = tsfast.models.Autoformer(2, 2, 2, seq_len=16, label_len=8, pred_len=8, d_model=8, n_heads=2, d_ff=8)
while True:
    model(*[torch.randn(2, 16, channel_count) for channel_count in (2, 4, 2, 4)]).sum().backward()
"""
    with tsfast.use_backend("auto"):
        assert run_profile("--steps 1 train.py", script) == 0
    assert "Replayed as CUDA graphs: (model)" in capsys.readouterr().out


def test_a_module_is_profiled_like_a_script(run_profile, capsys):
    assert run_profile("--warmup 1 --steps 1 -m train 100") == 0
    assert "tsfast::decompose " in capsys.readouterr().out


def test_an_error_in_the_script_propagates(run_profile):
    with pytest.raises(ValueError, match="from the script"):
        run_profile("train.py", "raise ValueError('from the script')")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: SCRIPT"),
        ("missing.py", "missing.py is not a file"),
        ("--steps 0 train.py", "--steps must be at least 1, got 0"),
        ("--trace missing/trace.json train.py", "--trace must be a file in an existing directory"),
        ("--nvtx --trace trace.json train.py", "not allowed with argument --nvtx"),
    ],
)
def test_invalid_options_are_rejected(arguments, message, run_profile, capsys):
    with pytest.raises(SystemExit):
        run_profile(arguments)
    assert message in capsys.readouterr().err
