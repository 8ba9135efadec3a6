"""Run worker processes in parallel, and give one at a time exclusive use of the machine.

Workers compile side by side. When one is ready to time, the others are suspended with SIGSTOP until it has finished,
so no worker waits for a slower one's compilation.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_ACQUIRE, _RELEASE = "acquire", "release"


class Task(NamedTuple):
    """A worker runs `python *arguments FILE_DESCRIPTOR`, and opens a `Channel` on that descriptor."""

    name: str
    arguments: Sequence[str]


class Channel:
    """A worker's connection to the scheduler."""

    def __init__(self, file_descriptor: int) -> None:
        os.set_inheritable(file_descriptor, False)
        self._connection = Connection(file_descriptor)

    def send_result(self, result: Any) -> None:
        self._connection.send(result)

    @contextlib.contextmanager
    def acquire_machine(self) -> Iterator[None]:
        self._connection.send(_ACQUIRE)
        self._connection.recv()
        try:
            yield
        finally:
            self._connection.send(_RELEASE)


@dataclass
class _Worker:
    task: Task
    process: subprocess.Popen[bytes]
    connection: Connection
    is_waiting: bool = False

    def signal_group(self, signal_number: int) -> None:
        """The group includes the compilers that the worker has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


def _start_worker(task: Task, log_directory: Path) -> _Worker:
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    connection, worker_connection = multiprocessing.Pipe()
    with worker_connection, (log_directory / f"{task.name}.log").open("w") as log:
        descriptor = worker_connection.fileno()
        process = subprocess.Popen(
            [sys.executable, "-u", *task.arguments, str(descriptor)],
            cwd=log_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            process_group=0,
        )
    return _Worker(task, process, connection)


def run_tasks(
    tasks: Sequence[Task],
    worker_count: int,
    deadline: float,
    log_directory: Path,
    on_result: Callable[[Any], object],
) -> dict[str, bool | None]:
    """Returns whether each task succeeded, or None if it had not finished when `time.monotonic()` passed `deadline`.

    A task succeeds if its worker sends None as its last result. Earlier tasks start first, and get the machine first.
    """
    outcomes: dict[str, bool | None] = {task.name: None for task in tasks}
    pending_tasks, workers = list(tasks), []
    owner: _Worker | None = None

    def set_owner(new_owner: _Worker | None) -> None:
        nonlocal owner
        owner = new_owner
        for worker in workers:
            worker.signal_group(signal.SIGCONT if owner in (None, worker) else signal.SIGSTOP)

    def receive_message(worker: _Worker) -> None:
        try:
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            message = False
        if message is None or message is False:
            outcomes[worker.task.name] = message is None
            worker.kill()
            workers.remove(worker)
            if worker is owner:
                set_owner(None)
        elif message == _ACQUIRE:
            worker.is_waiting = True
        elif message == _RELEASE:
            set_owner(None)
        else:
            on_result(message)

    try:
        while (pending_tasks or workers) and (remaining_seconds := deadline - time.monotonic()) > 0:
            if owner is None:
                while pending_tasks and len(workers) < worker_count:
                    workers.append(_start_worker(pending_tasks.pop(0), log_directory))
                if (next_owner := next((worker for worker in workers if worker.is_waiting), None)) is not None:
                    set_owner(next_owner)
                    next_owner.is_waiting = False
                    with contextlib.suppress(ConnectionError):  # a worker that has died is detected by its EOF
                        next_owner.connection.send(True)
            # A suspended worker may have written half a message, so only the owner is read while there is one.
            readable = {worker.connection: worker for worker in (workers if owner is None else [owner])}
            for connection in wait(list(readable), min(remaining_seconds, 3600)):
                receive_message(readable[connection])
    finally:
        for worker in workers:
            worker.kill()
    return outcomes
