"""One actor pool for all the steps of a build.

A dataset's actors end with it, and a new worker spends two seconds on imports. But a dataset's rows
must exist when it starts, and the shuffle's jobs are not known until the shards are tokenized. So
here the rows are tickets, each good for the next row of jobs that nobody has taken. As a ticket
holds no work until then, an actor can have one in reserve, and goes on without waiting for Ray.
"""

import os
import pickle
import time
import uuid
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from sgt_ray.pipeline.executor import datasets
from sgt_ray.pipeline.executor.ledger import store
from sgt_ray.pipeline.executor.worker import Results, Worker

_SPARE_TICKETS = 16
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.2
_FINISHED = b"finished"

_Answer = tuple[int | None, Results]
"""The number of the row that a ticket did, if any, and its results."""


@dataclass
class _Rows:
    """The rows of jobs, numbered, in Ray's key-value store."""

    prefix: str
    seen: int = 0
    """How many of them this process has looked at."""
    is_behind: bool | None = None
    """Whether rows that it has not looked at may be its own, from before a restart."""

    def add(self, first: int, worker: Worker, rows: Sequence[bytes]) -> None:
        key = f"{self.prefix}worker/{first}"
        store().put(key, pickle.dumps(worker))
        for number, row in enumerate(rows, first):
            store().put(f"{self.prefix}{number}", pickle.dumps((key, row)))

    def withdraw(self) -> None:
        store().put(f"{self.prefix}withdrawn", b"yes")

    def finish(self, number: int) -> None:
        store().put(f"{self.prefix}{number}", _FINISHED)

    def __call__(self, ticket: bytes) -> _Answer:
        # If an actor dies just after answering, Ray runs the ticket again and ignores what it says.
        if store().get(spent := f"{self.prefix}spent/{ticket.decode()}"):
            return None, []
        while (entry := self._await(number := self._take())) == _FINISHED:
            pass
        if not entry:
            return None, []
        key, row = pickle.loads(entry)
        results = _worker_at(key)(row)
        store().put(spent, b"yes")
        return number, results

    def _take(self) -> int:
        """Rows belong to actors. One that Ray restarts looks through all, and finds its own.

        Any other skips to the last that was taken, or the requests would grow as rows times actors.
        """
        import ray

        actor = str(ray.get_runtime_context().get_actor_id()).encode()
        if self.is_behind is None:
            self.is_behind = bool(store().get(began := f"{self.prefix}began/{actor.decode()}"))
            store().put(began, b"yes")
        while True:
            if not self.is_behind:
                self.seen = max(self.seen, int(store().get(f"{self.prefix}taken") or 0))
            key, self.seen = f"{self.prefix}taker/{self.seen}", self.seen + 1
            if not store().get(key):
                store().put(key, actor, overwrite=False)
                store().put(f"{self.prefix}taken", b"%d" % self.seen)
                self.is_behind = False
            if store().get(key) == actor:
                return self.seen - 1

    def _await(self, number: int) -> bytes | None:
        pause = _FIRST_PAUSE_SECONDS
        while not (entry := store().get(f"{self.prefix}{number}")):
            if store().get(f"{self.prefix}withdrawn"):
                break
            time.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE_SECONDS))
        return entry


@lru_cache(1)
def _worker_at(key: str) -> Worker:
    """Once for each step, so that an actor keeps the tokenizer that it has loaded."""
    return pickle.loads(store().get(key))


class WarmPool:
    def __init__(self, max_cpus: int | None) -> None:
        self._max_cpus = max_cpus
        self._added = self._tickets = 0
        # So that there is always one for an actor that has a row to do again.
        self._spare = 2 * (max_cpus or os.cpu_count() or 1) + _SPARE_TICKETS

    def mapped(self, worker: Worker, rows: Sequence[bytes]) -> Generator[Results, None, None]:
        if len(rows) + self._spare > self._tickets:
            self._start(2 * (len(rows) + self._spare))
        self._rows.add(self._added, worker, rows)
        unfinished = set(range(self._added, self._added + len(rows)))
        self._added += len(rows)
        while unfinished:
            number, results = next(self._results)
            self._tickets -= 1
            if number in unfinished:  # A restarted actor may answer a second time.
                unfinished.remove(number)
                self._rows.finish(number)
                yield results

    def _start(self, tickets: int) -> None:
        """Tickets run out only in a build so large that new actors cost little."""
        if self._tickets:
            self._rows.withdraw()
            self._results.close()
        self._rows: _Rows = _Rows(f"sgt-ray/{uuid.uuid4().hex}/")
        self._added, self._tickets = 0, tickets
        items = [b"%d" % ticket for ticket in range(tickets)]
        self._results: Generator[_Answer, None, None] = datasets.mapped(
            "build", self._rows, items, self._max_cpus, rows_per_actor=2
        )
