"""Atomic file writes that preserve ownership and permissions."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path


def check_writable(path: Path) -> None:
    """A rename checks only the directory's permissions, so this checks the file's own."""
    target = path if path.exists() else path.resolve().parent
    if path.is_dir():
        error_code = errno.EISDIR
    elif not target.exists():
        error_code = errno.ENOENT
    elif not os.access(target, os.W_OK) or not target.stat().st_mode & 0o222:  # `access` is true for root
        error_code = errno.EACCES
    else:
        return
    raise OSError(error_code, os.strerror(error_code), str(path))


def _copy_access(source: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(source.st_mode)
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(path, -1, source.st_gid)
            os.chown(path, source.st_uid, -1)
    path.chmod(mode if path.stat().st_gid == source.st_gid else mode & ~stat.S_IRWXG)


def write_atomically(path: Path, content: bytes, template: Path | None = None) -> None:
    """The file keeps its owner and mode. A new one takes those of `template`, if that exists."""
    check_writable(path)
    if path.exists() and not path.is_file():  # a pipe or device must be written to, not replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    original_stat = next((file.stat() for file in (path, template) if file and file.exists()), None)
    try:
        with open(
            temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if original_stat else 0o666)
        ) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if original_stat:
            _copy_access(original_stat, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def find_unused_path(path: Path) -> Path:
    """The first of `path`, name-2, name-3 and so on that does not exist."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate
