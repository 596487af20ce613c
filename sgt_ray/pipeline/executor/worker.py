"""What a worker does with a row of jobs: each once, and none again and again."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sgt_ray import storage
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor import nodes
from sgt_ray.pipeline.executor.ledger import Ledger
from sgt_ray.storage import retry

_MAX_DEATHS = 3
_MAX_LOST_NODES = 20

Results = list[tuple[int, bytes]]
"""Jobs' numbers, each with its pickled result."""


@dataclass
class Worker:
    """A worker does a row's unfinished jobs, and gives up on one that keeps killing it."""

    work: bytes
    """The pickled function that does one job."""
    access: nodes.Access
    ledger: Ledger = field(default_factory=Ledger)

    @cached_property
    def _work(self) -> Callable[[Any], Any]:
        return storage.retrying(pickle.loads(self.work))

    def __call__(self, row: bytes) -> Results:
        retry.send_notes_to(self.ledger.leave_note)
        results = []
        for number, job in pickle.loads(row):
            try:
                results.append((number, self._once(number, job)))
            except SgtError as error:  # As a result, it reaches the user without a traceback.
                return [*results, (number, pickle.dumps(error))]
        return results

    def _once(self, number: int, job: Any) -> bytes:
        entry = self.ledger.read(number)
        if entry.result:
            return entry.result
        _refuse_if_fatal(job.name, entry.nodes)
        self.ledger.write(number, entry := entry.attempted_here())
        with explaining_os_errors():
            self.access.take()
            result = pickle.dumps(self._work(job))
        self.ledger.write(number, entry._replace(result=result))
        return result


def _refuse_if_fatal(job: str, failed_on: Sequence[str]) -> None:
    """Stop at a job that has failed too often.

    A worker that went down with its node, as spot instances do, says nothing about the job.
    """
    if len(failed_on) < _MAX_DEATHS:
        return
    living = nodes.living_ids()
    if (deaths := sum(node in living for node in failed_on)) >= _MAX_DEATHS:
        raise SgtError(
            f"The worker for {job} has died {deaths} times, so the build stops. "
            "Finished work is kept.\nIf the source has a filter function, check that it does "
            "not crash or end its process. Otherwise the usual cause is memory: give each CPU "
            "more of it (use fewer with --cpus), or lower `max_line_bytes` or `block_tokens`."
        )
    if (lost := len(set(failed_on) - living)) >= _MAX_LOST_NODES:
        raise SgtError(
            f"{lost} nodes were lost while they worked on {job}, so the build stops. Finished "
            "work is kept. Use nodes that last longer than spot instances, or split that shard."
        )
