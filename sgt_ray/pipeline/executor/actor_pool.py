"""One pool of actors for all the steps of a build on a private Ray.

A Ray dataset's actors end with it, and each new one spends two seconds on imports. So where nobody
can see the datasets in a dashboard, the same actors do every step.
"""

import pickle
from collections.abc import Generator, Sequence
from typing import Any

from sgt_ray.pipeline.executor.worker import Results, Worker


class _Actor:
    """An actor keeps the worker of the current step, and with it the tokenizer that it loaded."""

    def __init__(self) -> None:
        self._stored: list[Any] = []

    def do(self, stored: list[Any], row: bytes) -> Results:
        """Do a row of jobs.

        `stored` has a reference to the worker. Outside a list, Ray would send the worker.
        """
        import ray

        if stored != self._stored:
            self._worker, self._stored = pickle.loads(ray.get(stored[0])), stored
        return self._worker(row)


class ActorPool:
    """An actor pool gives each row to the next actor that is free. Ray restarts one that dies."""

    def __init__(self) -> None:
        import ray.util

        self._pool = ray.util.ActorPool([])
        self._size, self._cpus = 0, int(ray.cluster_resources()["CPU"])
        self._actor: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(_Actor)

    def mapped(self, worker: Worker, rows: Sequence[bytes]) -> Generator[Results, None, None]:
        """Give what the worker makes of each row, as they finish."""
        import ray

        while self._size < min(len(rows), self._cpus):
            self._pool.push(self._actor.remote())
            self._size += 1
        stored = [ray.put(pickle.dumps(worker))]
        yield from self._pool.map_unordered(
            lambda actor, row: actor.do.remote(stored, row), [*rows]
        )
