"""Select the device that a run trains or forecasts on."""

import os

import torch

from tsfast.forecasting.diagnostics import InputError


def select_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU if there is one. Under torchrun, each process takes its own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.zeros(1, device=device).cpu()  # the copy fails for the meta device, which has no data
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name or 'cuda'} is not available: {str(error).splitlines()[0]}") from None
    return device
