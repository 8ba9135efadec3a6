"""Run probes under fixed settings and on a private generator, whatever the caller's settings are."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tsfast._compat import GLOBAL_CALL_HOOKS
from tsfast.hosts.verification.errors import VerificationError
from tsfast.ops.backend import use_backend_in_thread

_FUNCTIONS_WITH_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("normal", "bernoulli", "multinomial", "poisson", "kaiming_uniform_"),
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "geometric_", "log_normal_"),
}
_FUNCTIONS_WITHOUT_GENERATOR = {
    *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
    *("rrelu", "gumbel_softmax"),
}
_thread_state = threading.local()


def _replace_accelerator(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps")) else value


class CpuOnlyMode(TorchFunctionMode):
    """Keeps tensors on the CPU, for hosts that move them to a GPU whatever their inputs' device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.cuda:
            return args[0]
        args = map(_replace_accelerator, args) if function is Tensor.to else args
        return function(*args, **{name: _replace_accelerator(value) for name, value in (kwargs or {}).items()})


class _PrivateGeneratorMode(CpuOnlyMode):
    """Redirects this thread's random draws to `generator`, so that other threads keep their random streams."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is F.dropout:
            return self._apply_dropout(args[0], kwargs["p"] if kwargs["training"] else 0.0)
        if name in _FUNCTIONS_WITHOUT_GENERATOR or kwargs.get("dropout_p"):
            raise VerificationError(f"it calls `{name}`, whose random numbers a probe cannot control")
        if name in _FUNCTIONS_WITH_GENERATOR and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return super().__torch_function__(function, types, args, kwargs)

    def _apply_dropout(self, x: Tensor, dropout_p: float) -> Tensor:
        """Draws the mask as the reference backend does, so that the host's dropout and ours are comparable."""
        if not dropout_p:
            return x
        dropout_mask = torch.rand(x.shape, device="cpu", generator=self.generator) >= dropout_p
        return x * dropout_mask / (1 - dropout_p)


def is_probing() -> bool:
    return getattr(_thread_state, "is_probing", False)


@contextlib.contextmanager
def isolate_probe() -> Iterator[torch.Generator]:
    """Yields the generator that replaces the default one in this thread. No global module hook runs meanwhile."""
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as stack:
        contexts: tuple[Any, ...] = (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            use_backend_in_thread("reference"),
            warnings.catch_warnings(action="ignore"),
            _PrivateGeneratorMode(generator),
            mock.patch.object(_thread_state, "is_probing", True, create=True),
            *(mock.patch.dict(hooks, clear=True) for hooks in GLOBAL_CALL_HOOKS if hooks),
        )
        for context in contexts:
            stack.enter_context(context)
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield generator
