"""Use an installed tsfast as its README does. Run this outside the checkout: it writes to the current directory."""

import os
import subprocess
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import pandas as pd
import torch

import tsfast
import tsfast_kernels

assert all(Path(package.__file__).is_relative_to(sys.prefix) for package in (tsfast, tsfast_kernels))

x = torch.randn(2, 30, 2, 4)
results = []
for backend in ("reference", "pytorch", "triton"):
    with tsfast.use_backend(backend):
        attended, _ = tsfast.ops.prob_attention(x, x, x, 2, seed=0)
        correlated, _ = tsfast.ops.auto_correlation(x, x.flip(1), x)
        results.append((attended, correlated, tsfast.ops.series_decomp(x.flatten(2), 5)))
    torch.testing.assert_close(results[-1], results[0])

series = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=200), "load": torch.arange(200).sin().numpy()})
series.to_csv("series.csv", index=False)
for command in (
    "train series.csv --d-model 8 --d-ff 8 --n-heads 2 --epochs 1 --seq-len 8 --pred-len 4 --out run",
    "forecast run series.csv --out forecast.csv --plot forecast.png",
    "bench decomposition --shape 2,48,2,8 --baselines reference --seconds 0.01",
):
    subprocess.run([Path(sys.executable).with_name("tsfast"), *command.split()], check=True)
assert len(pd.read_csv("forecast.csv")) == 4
print(f"tsfast {tsfast.__version__} runs from {sys.prefix} on Python {sys.version.split()[0]}")
