"""The loader's side of its worker processes: starting them, talking to them, and seeing that none is left."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import pickle
import signal
import socket
import time
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NoReturn

from minitensor.utils.data import transport, worker
from minitensor.utils.data.channel import Channel
from minitensor.utils.data.transport import Arrival, Inbox, Message
from minitensor.utils.data.worker import Failure, Job, Reply, Start, Task

_CHECK_SECONDS = 1.0  # a worker's death closes its channel at once, unless a child of its own holds that open


class _DeferredJob:
    """A job that arrives as None if it is pickled, and leaves its bytes to be sent through the channel.

    multiprocessing would wait for ever to write a large one to a child that has died, and would lose the traceback of
    one that cannot be unpickled. Yet locks and shared values can be pickled only while it is starting the process.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pickled: memoryview | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = ForkingPickler.dumps(self.job)
        return type(None), ()


class _Link:
    """One worker, as the loader sees it."""

    everyone: ClassVar[weakref.WeakSet[_Link]] = weakref.WeakSet()

    def __init__(self, end: socket.socket, timeout: float) -> None:
        self.channel, self.inbox = Channel(end, timeout or None), Inbox()
        self.process: Any = None
        _Link.everyone.add(self)

    def hang_up(self) -> None:
        self.channel.close()
        self.inbox.clear()
        self.process = None


def _disown() -> None:
    """A forked child must not keep its parent's channels open, or their workers would never see them close."""
    for link in list(_Link.everyone):
        link.hang_up()


os.register_at_fork(after_in_child=_disown)


def _stop(links: list[_Link], patience: float) -> None:
    processes = [link.process for link in links if link.process is not None]
    for link in links:
        link.hang_up()
    deadline = time.monotonic() + patience
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return "closed its channel" if exit_code is None else f"exited with code {exit_code}"
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


class Pool:
    """Workers that last until `stop`, or until nothing refers to this. They serve one epoch at a time."""

    def __init__(self, job: Job, context: Any, seed: int, timeout: float) -> None:
        self.size, self.epoch, self._timeout = job.num_workers, 0, timeout
        self._links: list[_Link] = []
        weakref.finalize(self, _stop, self._links, worker.GRACE_SECONDS)
        is_forked = context.get_start_method() == "fork"
        deferred = [_DeferredJob(job) for _ in range(self.size)]
        with self._stopping_on_error():
            for identity, own in enumerate(deferred):
                ours, theirs = socket.socketpair()
                self._links.append(link := _Link(ours, timeout))
                with theirs:
                    arguments = job if is_forked else own, identity, seed, theirs
                    process = context.Process(target=worker.main, args=arguments, daemon=True)
                    process.start()
                link.process = process
            for link, own in zip(self._links, deferred, strict=True):  # only now, so that they all start up at once
                if own.pickled is not None:
                    self._send(link, own.pickled)

    @property
    def is_running(self) -> bool:
        return all(link.process is not None for link in self._links)

    def stop(self) -> None:
        _stop(self._links, worker.GRACE_SECONDS)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """After Ctrl-C, or anything else that may cut a message in two, the channels are of no more use."""
        try:
            yield
        except BaseException:
            _stop(self._links, 0)
            raise

    def _send(self, link: _Link, message: bytes | memoryview) -> None:
        try:
            link.channel.send(message)
        except ConnectionError:
            pass  # the worker has died, as `receive` will tell
        except TimeoutError:
            self._time_out()

    def ask(self, identity: int, start: Start | None, number: int, request: Any = None) -> None:
        link = self._links[identity]
        with self._stopping_on_error():
            self._send(link, transport.dumps(Task(self.epoch, start, number, request, link.inbox.returns())))

    def receive(self, arrived: dict[int, Reply[Arrival]], since: float) -> None:
        """Wait a while for messages, and add this epoch's outcomes to `arrived`. The timeout runs from `since`."""
        links = {link.channel.fileno(): link for link in self._links}
        left = since + self._timeout - time.monotonic() if self._timeout else _CHECK_SECONDS
        with self._stopping_on_error():
            ready: list[Any] = multiprocessing.connection.wait(links, min(max(left, 0), _CHECK_SECONDS))
            for descriptor in ready:
                self._read(links[descriptor], arrived)
            if not ready:
                for link in self._links:
                    if not link.process.is_alive():
                        self._report_death(link)
                if left <= 0:
                    self._time_out()

    def _read(self, link: _Link, arrived: dict[int, Reply[Arrival]]) -> None:
        try:
            data, descriptor = link.channel.receive()
        except ConnectionError:
            self._report_death(link)
        except TimeoutError:
            self._time_out()
        reply = pickle.loads(data)
        if descriptor is not None:
            link.inbox.add(reply, descriptor)
        elif isinstance(reply, Failure):
            raise reply.error()
        else:
            outcome = link.inbox.accept(reply.outcome) if isinstance(reply.outcome, Message) else reply.outcome
            if reply.epoch == self.epoch:
                arrived[reply.number] = reply._replace(outcome=outcome)

    def _time_out(self) -> NoReturn:
        raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds of waiting for a batch") from None

    def _report_death(self, link: _Link) -> NoReturn:
        link.process.join(_CHECK_SECONDS)
        raise RuntimeError(
            f"DataLoader worker {self._links.index(link)} (pid {link.process.pid}) "
            f"{_cause_of_death(link.process.exitcode)}; num_workers=0 loads in this process, which may show why"
        ) from None
