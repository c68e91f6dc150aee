"""Runs in other processes: on this machine, or on a Dask cluster.

Both pools yield, twice a second, the runs that have ended since. A worker that dies is replaced,
and its run goes on from its checkpoint.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import cloudpickle
import psutil
from joblib.externals import loky

from bayes_cl.data import Stream
from bayes_cl.errors import InputError
from bayes_cl.experiments.runs.running import Job, failed, perform
from bayes_cl.experiments.storage.records import Run
from bayes_cl.memory import container_limits

Streams = dict[str, Stream]  # for each arm; one that they share is sent once

_TICK = 0.5  # seconds
_CONNECT_TIMEOUT = 10  # seconds
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

# Pyro's handlers and the random generators belong to the process, and a Dask worker may have many
# threads.
_ONE_AT_A_TIME = threading.Lock()


def usual_workers(stream: Stream, threads: int, device: str) -> int:
    """As many as fill the cores that this process may use, and fit in memory. One on a GPU."""
    if device != "cpu":
        return 1
    each = 2**30 + 6 * stream[0].train.inputs.nbytes  # torch, and a few copies of the data
    memory = min([psutil.virtual_memory().available, *container_limits()])
    return max(1, min(loky.cpu_count() // threads, memory // each))


def on_processes(jobs: list[Job], streams: Streams, workers: int) -> Iterator[list[Run]]:
    # A pool for each worker, since a death breaks its whole pool.
    def start() -> loky.ProcessPoolExecutor:
        environment = dict.fromkeys(_THREAD_SETTINGS, str(jobs[0].threads))
        return loky.ProcessPoolExecutor(
            1, initializer=_start_worker, initargs=(os.getpid(),), env=environment
        )

    data = _pack(streams)
    waiting = deque((job, _pack(job), False) for job in jobs)
    idle = [start() for _ in range(workers)]
    busy: dict[futures.Future, tuple[loky.ProcessPoolExecutor, Job, bytes, bool]] = {}
    try:
        while waiting or busy:
            while waiting and idle:
                job, packed, retried = waiting.popleft()
                busy[idle[-1].submit(_perform_packed, packed, data)] = (
                    idle[-1],
                    job,
                    packed,
                    retried,
                )
                idle.pop()
            for future in futures.wait(busy, _TICK, futures.FIRST_COMPLETED).done:
                pool, job, packed, retried = busy.pop(future)
                died = isinstance(future.exception(), futures.BrokenExecutor)
                idle.append(start() if died else pool)
                if died and not retried:
                    waiting.appendleft((job, packed, True))
                elif died:
                    yield [
                        _lost(job, InputError("its process died twice, perhaps for lack of memory"))
                    ]
                else:
                    yield [_outcome(job, future)]
            yield []
    finally:
        for pool in [*idle, *(entry[0] for entry in busy.values())]:
            pool.shutdown(kill_workers=True)


def on_cluster(
    jobs: list[Job], streams: Streams, address: str, say: Callable[[str], object]
) -> Iterator[list[Run]]:
    with _connect(address) as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        if not client.nthreads():
            say(f"Waiting for workers; `dask worker {address}` starts one.")
        # Submitted and not scattered, so that the scheduler can send it again if the workers that
        # hold it die.
        data = client.submit(bytes, _pack(streams), pure=False)
        busy = {
            client.submit(_perform_packed, _pack(job), data, pure=False, priority=-index): job
            for index, job in enumerate(jobs)
        }
        while busy:
            time.sleep(_TICK)
            if client.status != "running" or any(future.cancelled() for future in busy):
                raise InputError(
                    f"lost the Dask scheduler at {address}; the same command goes on from here"
                )
            yield [
                _outcome(busy.pop(future), future)
                for future in list(busy)
                if future.status in ("finished", "error")
            ]


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("a scheduler needs Dask: pip install 'bayes-cl[cluster]'") from None
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address}; `dask scheduler` starts one ({error})"
        ) from None


def _pack(value: Job | Streams) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the model or a scheme cannot be sent to another process ({error}); use one worker"
        ) from None


def _perform_packed(packed: bytes, streams: bytes) -> Run:
    with _ONE_AT_A_TIME:
        job = pickle.loads(packed)
        return perform(job, pickle.loads(streams)[job.run.scheme])


def _outcome(job: Job, future: Any) -> Run:
    try:
        return future.result()
    except OSError:
        raise  # a full disk stops the whole experiment
    except Exception as error:
        return _lost(job, error)


def _lost(job: Job, error: Exception) -> Run:
    return failed(job.folder.read(job.run) if job.folder else job.run, error)


def _start_worker(parent: int) -> None:
    # loky retires a worker that has grown by 300 MB since its first job, and has no setting for it.
    # That is no leak here: a later run may load JAX, or hold a larger posterior.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    _end_with(parent)


def _end_with(parent: int) -> None:
    """After a kill -9 of the command, its workers must not write beside those of the next one."""

    def watch() -> None:
        while os.getppid() == parent and psutil.pid_exists(parent):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
