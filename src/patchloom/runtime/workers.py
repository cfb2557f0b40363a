"""Work distributed over any `concurrent.futures.Executor`, with the results of one process in the same order."""

import gc
import multiprocessing
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from patchloom.errors import InputError, import_extra
from patchloom.feedback import collected_notes, few_notes, note
from patchloom.runtime.placement import usable_cores

Result = TypeVar("Result")
_DASK_LOSSES = ("KilledWorker", "ClosedClientError", "CommClosedError")
_AHEAD = 512  # parts under way at once: enough for 64 machines of several workers


def distribute(
    function: Callable[[Any, Any], Result], shared: Any, parts: Iterable[Any], executor: Executor | None
) -> Iterator[Result]:
    """`function(shared, part)` for each part. A worker unpickles `shared` once.

    A part whose worker died, and which the executor does not try again, is done in this process.
    """
    if executor is None:
        yield from (function(shared, part) for part in parts)
        return
    if not isinstance(executor, Executor):
        raise InputError("executor must be a concurrent.futures.Executor, such as Dask's client.get_executor()")
    packed, pending, lost = pickle.dumps(shared), deque[tuple[Any, Future[Any] | None]](), False

    def submitted(part: Any) -> Future[Any] | None:
        try:
            return executor.submit(_work, function, packed, part, os.getpid())
        except Exception as error:
            if _is_loss(error):
                return None
            raise

    def result(part: Any, future: Future[Any] | None) -> Result:
        nonlocal lost
        try:
            if future is not None:
                answer, notes = future.result()
                for message in notes:
                    note(message)
                return answer
        except Exception as error:
            if not _is_loss(error):
                raise
        if not lost:
            note("a worker died, so what the executor does not try again is done in this process")
        lost = True
        return function(shared, part)

    try:
        with few_notes(20):
            for part in parts:
                pending.append((part, submitted(part)))
                if len(pending) > min(_AHEAD, max(8, 2**30 // len(packed))):
                    yield result(*pending.popleft())
            while pending:
                yield result(*pending.popleft())
    finally:
        for _, future in pending:
            if future is not None:
                future.cancel()


def _is_loss(error: Exception) -> bool:
    """Of a worker or the scheduler. Dask's errors are known by name, since it need not be installed."""
    return isinstance(error, BrokenExecutor | CancelledError) or type(error).__name__ in _DASK_LOSSES


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_follower() -> bool:
    """Whether torchrun started this process as a worker other than the first."""
    return under_torchrun() and os.environ.get("RANK") != "0"


def part_size(count: int, most: int) -> int:
    """Up to `most` items in a part, and fewer where that would leave workers idle."""
    return max(1, min(most, count // 16))


def in_parts(items: Sequence[Any], most: int) -> list[Any]:
    size = part_size(len(items), most)
    return [items[first : first + size] for first in range(0, len(items), size)]


def anywhere(item: Any) -> Any:
    """A path as a worker in another directory must be given it."""
    return Path(item).expanduser().absolute() if isinstance(item, str | os.PathLike) else item


def as_given(text: str, item: Any) -> str:
    """A worker's text about `item`, with the path as the user spelled it."""
    relative = isinstance(item, str | os.PathLike) and not Path(item).expanduser().is_absolute()
    return text.replace(f"{Path.cwd()}{os.sep}", "") if relative else text


_unpacked = lru_cache(1)(pickle.loads)


def _work(function: Callable[[Any, Any], Result], packed: bytes, part: Any, client: int) -> tuple[Result, list[str]]:
    shared = _unpacked(packed)
    if os.getpid() != client and multiprocessing.parent_process() is not None and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # its siblings have the other cores
    with collected_notes() as notes:
        return function(shared, part), notes


@contextmanager
def local_executor(module: str) -> Iterator[Executor]:
    """A process for each core. joblib's pool starts them without running the caller's script again.

    Each imports `module` at once, so that none waits for its first part to do so.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    executor = ProcessPoolExecutor(usable_cores(), initializer=_prepare, initargs=(module,))
    try:
        yield executor
    finally:
        executor.shutdown(kill_workers=True)


def _prepare(module: str) -> None:
    gc.set_threshold(100_000)  # the default would go through the libraries' many objects again and again
    import_module(module)


@contextmanager
def dask_executor(address: str | None) -> Iterator[Executor | None]:
    """The executor of the Dask scheduler at `address`, if there is one."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask", "--dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        if not client.nthreads():
            note(f"the scheduler at {address} has no workers yet; waiting for some")
        yield client.get_executor(pure=False)
