"""The counts of launches and bytes, on calls whose counts are known."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import tsfast
from bench import store
from bench.counts import __main__ as command
from bench.counts.recording import Launch, record_launches


def create_meta_tensor(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


def test_a_view_counts_by_its_own_elements_and_is_no_launch():
    x, row = create_meta_tensor(8, 6), create_meta_tensor(3)
    with record_launches() as launches:
        x[:, ::2] + row.expand(8, 3)
    assert launches == [Launch("aten::add.Tensor", 4 * (24 + 3 + 24))]


def test_work_on_the_cpu_is_no_launch():
    with record_launches() as launches:
        int(torch.arange(5).add(1).to("meta")[0])
    assert launches == []


def test_dropout_and_dense_attention_are_one_launch_each_way():
    x = create_meta_tensor(2, 4, 16, 8)
    q, k, v = (create_meta_tensor(*x.shape) for _ in range(3))
    with record_launches() as launches:
        torch.autograd.grad(F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.1), 0.1), (q, k, v), x)
    assert len(launches) == 4


def test_a_convolution_keeps_channels_last():
    with record_launches() as launches:
        F.conv2d(create_meta_tensor(2, 1, 9, 4).permute(0, 3, 1, 2), create_meta_tensor(6, 4, 1, 3)).permute(
            0, 2, 3, 1
        ).contiguous()
    assert [launch.name for launch in launches] == ["aten::convolution"]


def test_a_kernel_counts_its_arguments():
    x = create_meta_tensor(2, 48, 16)
    with record_launches() as launches:
        tsfast.nn.SeriesDecomp(25)(x)
    assert [launch.byte_count for launch in launches] == [3 * x.nbytes]


@pytest.mark.parametrize(("model", "package"), [("nf_autoformer", "neuralforecast"), ("hf_informer", "transformers")])
def test_the_command_stores_what_it_lists(model, package, tmp_path, capsys):
    pytest.importorskip(package)
    command.main([model, "--list", "--results", str(tmp_path)])
    stock_row, tsfast_row = store.read_rows(tmp_path / store.COUNTS_FILE)
    listed = [line.split() for line in capsys.readouterr().out.partition("\n\n")[0].splitlines()[3:]]
    assert len(listed) == int(tsfast_row["launch_count"]) < int(stock_row["launch_count"])
    assert sum(float(row[1]) for row in listed) / 1e3 == pytest.approx(float(tsfast_row["gb"]), rel=1e-3)
    assert any(name.endswith("_kernel") for name, _ in listed)


def test_an_unknown_model_is_named(capsys):
    with pytest.raises(SystemExit):
        command.main(["informer"])
    assert "no model is named informer; choose from nf_autoformer" in capsys.readouterr().err
