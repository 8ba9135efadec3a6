"""The run directory. After an interrupted write it still holds a complete model: the old one or the new one."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from tsfast.forecasting.diagnostics import InputError, logger
from tsfast.forecasting.io.atomic_files import check_writable, write_atomically

FORMAT_VERSION = 3
METADATA_FILE = "run.json"
METRICS_FILE = "metrics.json"
_LOCK_FILE = ".lock"
_WEIGHTS_FILE = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def _migrate_version_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 does not record the rows that were learned. The settings that it lacks have defaults."""
    return metadata | {"learned_until": None}


def _migrate_version_2(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 2 records only the end of the learned rows, and no reading options. Its opening hours are in UTC."""
    learned_until = metadata["learned_until"]
    learned_ranges = [] if learned_until is None else [[None, learned_until]]
    return metadata | {"learned_ranges": learned_ranges, "file_format": {"given": {}, "detected": {}}}


_MIGRATIONS = {1: _migrate_version_1, 2: _migrate_version_2}  # each to the next version


def _write_json(directory: Path, name: str, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    write_atomically(directory / name, text.encode(), template=directory / METADATA_FILE)


def _get_weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


@contextmanager
def lock_directory(directory: Path, overwrite: bool) -> Iterator[None]:
    """Take the exclusive write lock, which the OS releases when the process exits. A stored run needs `overwrite`."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / _LOCK_FILE, timeout=0))
        except Timeout:
            raise InputError(
                f"another training is writing to {directory}; wait for it, or choose another --out"
            ) from None
        for path in (directory / METADATA_FILE, directory / METRICS_FILE):
            if path.exists() and not overwrite:
                raise InputError(f"{directory} already holds a run; choose another --out, or pass --overwrite")
            check_writable(path)
        yield


def write_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    _write_json(directory, METRICS_FILE, metrics)


def write_run(directory: Path, metadata: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Weights are named after their content, so replacing the metadata file switches runs atomically."""
    content = safetensors.torch.save({key: value.cpu().contiguous() for key, value in weights.items()})
    name = _get_weights_name(content)
    write_atomically(directory / name, content, template=directory / METADATA_FILE)
    (directory / METRICS_FILE).unlink(missing_ok=True)  # they describe the previous weights
    _write_json(directory, METADATA_FILE, {"format_version": FORMAT_VERSION, "weights": name, **metadata})
    for path in directory.iterdir():
        if _WEIGHTS_FILE.fullmatch(path.name) and path.name != name:
            path.unlink()


def read_run(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """The metadata in the current format, the weights, and the metrics if training finished."""
    if not (directory / METADATA_FILE).is_file():
        raise InputError(f"{directory} is not a run: it has no {METADATA_FILE}")
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    if (version := metadata["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has format version {version}, and this tsfast reads up to {FORMAT_VERSION}; upgrade it"
        )
    for old_version in range(version, FORMAT_VERSION):
        metadata = _MIGRATIONS[old_version](metadata)
    name = metadata["weights"]
    if not _WEIGHTS_FILE.fullmatch(name) or _get_weights_name(content := (directory / name).read_bytes()) != name:
        raise InputError(f"{directory} is damaged: {name!r} is not the file that training wrote")
    return metadata, safetensors.torch.load(content), _read_metrics(directory / METRICS_FILE)


def _read_metrics(path: Path) -> dict[str, Any]:
    """An unreadable metrics file must not prevent loading the model."""
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, ValueError, TypeError):
        logger.warning("%s cannot be read, so the run is loaded without its scores", path)
        return {}
