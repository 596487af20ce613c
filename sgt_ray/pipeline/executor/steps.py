"""The executor, as the steps see it: jobs in, results out."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Protocol, TypeVar

from sgt_ray.cluster import Connection, Link
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.executor import metrics, nodes, ray_data
from sgt_ray.progress import Progress


class Job(Protocol):
    @property
    def name(self) -> str: ...


J = TypeVar("J", bound=Job)
R = TypeVar("R")


class Executor:
    """Starts or joins Ray when the first step needs it."""

    def __init__(
        self, connection: Connection, access: nodes.Access, progress: Progress, cleanup: ExitStack
    ) -> None:
        self._connection, self._access = connection, access
        self._progress, self._cleanup = progress, cleanup
        self._is_connected = False

    @cached_property
    def _link(self) -> Link:
        return self._cleanup.enter_context(self._connection.open(self._progress.note))

    def connect(self) -> None:
        if not self._is_connected:
            with self._progress.timing("start"):
                link, access = self._link, self._access
                self._access = replace(
                    access, environment={**access.environment, **link.environment}
                )
                list(link.stream(ray_data.prepare, None if link.is_private else self._access))
            self._is_connected = True

    def run(
        self,
        name: str,
        work: Callable[[J], R],
        rows: Sequence[Sequence[J]],
        *,
        actors: bool = False,
    ) -> Iterator[tuple[J, R]]:
        """Each job with its result, as they finish. A row's jobs go to one worker together."""
        jobs: list[J] = []
        pickled = []
        for row in rows:
            pickled.append(pickle.dumps(list(enumerate(row, len(jobs)))))
            jobs += row
        worker = ray_data.Worker(pickle.dumps(work), self._access)
        names = [job.name for job in jobs]
        step = ray_data.Step(name, worker, pickled, names, actors, self._connection.cpus)
        for number, content in self._link.stream(ray_data.run, step):
            if isinstance(result := pickle.loads(content), SgtError):
                raise result
            yield jobs[number], result

    def count(self, source: str, **amounts: int) -> None:
        """Add to the build's metrics."""
        self._link.tell(metrics.add, source, amounts)
