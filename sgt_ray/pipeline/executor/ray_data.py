"""Running a step's jobs on Ray Data.

A dataset's rows are jobs and their small results. Text and tokens go from storage to worker to
storage, and never enter the object store.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from sgt_ray import storage
from sgt_ray.cluster import Connection, real_home
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor import nodes
from sgt_ray.pipeline.executor.ledger import Ledger
from sgt_ray.pipeline.executor.metrics import Metrics
from sgt_ray.progress import Progress

_MAX_ATTEMPTS = 3
_NAMED_JOBS = 4


class Job(Protocol):
    @property
    def name(self) -> str: ...


J = TypeVar("J", bound=Job)
R = TypeVar("R")


@dataclass(frozen=True)
class _Worker:
    """Runs a row's jobs."""

    work: Callable[[Any], Any]
    access: nodes.Access
    ledger: Ledger

    def __call__(self, rows: pa.Table) -> pa.Table:
        results: list[tuple[int, Any]] = []
        for jobs in rows["jobs"].to_pylist():
            for number, job in pickle.loads(jobs):
                try:
                    results.append((number, self._once(number, job)))
                except SgtError as error:  # As a result, it reaches the user without a traceback.
                    results.append((number, error))
                    break
        return pa.table({"results": [pickle.dumps(results)]})

    def _once(self, number: int, job: Job) -> Any:
        entry = self.ledger.read(number)
        if entry.results:
            return entry.results[0]
        if entry.attempts >= _MAX_ATTEMPTS:
            raise SgtError(
                f"The worker for {job.name} has died {entry.attempts} times, so the build stops. "
                "Finished work is kept.\nIf the source has a filter function, check that it does "
                "not crash or end its process. Otherwise the usual cause is memory: give each CPU "
                "more of it (use fewer with --cpus), or lower `max_line_bytes` or `block_tokens`."
            )
        self.ledger.write(number, entry := entry.attempted_here())
        with explaining_os_errors():
            self.access.take()
            result = storage.retrying(self.work)(job)
        self.ledger.write(number, entry._replace(results=(result,)))
        return result


class Executor:
    """Runs steps, and starts or joins Ray when the first one needs it."""

    def __init__(
        self, connection: Connection, access: nodes.Access, progress: Progress, cleanup: ExitStack
    ) -> None:
        self._connection, self._access = connection, access
        self._progress, self._cleanup = progress, cleanup
        self._connected = False
        self.metrics = Metrics()

    def connect(self) -> None:
        if self._connected:
            return
        with self._progress.timing("start"):
            is_private = self._cleanup.enter_context(self._connection.open(self._progress.note))
            import ray.data  # noqa: F401  It sets up its logger, which we then quieten.

            environment = {**self._access.environment, **real_home(is_private)}
            self._access = replace(self._access, environment=environment)
            if not is_private:
                nodes.prove(self._access)
        self._cleanup.enter_context(self._connection.silenced("ray.data"))
        if not nodes.data_nodes():
            self._progress.note("The cluster has no CPU workers yet. The build waits for them.")
        self._connected = True

    def run(
        self,
        name: str,
        work: Callable[[J], R],
        rows: Sequence[Sequence[J]],
        *,
        actors: bool = False,
    ) -> Iterator[tuple[J, R]]:
        """Each job with its result, as they finish. A row's jobs go to one worker together."""
        import ray.data

        jobs: list[J] = []
        items = []
        for row in rows:
            items.append({"jobs": pickle.dumps(list(enumerate(row, len(jobs))))})
            jobs += row
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        del items
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = -1  # A large shard may take hours.

        ledger, unfinished = Ledger(), dict(enumerate(jobs))
        dataset = self._map(dataset, name, _Worker(work, self._access, ledger), len(rows), actors)
        dataset.set_name(name)
        batches = iter(
            dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        )
        try:
            with self._progress.watching(name, lambda: _awaited(dict(unfinished), ledger)) as moved:
                for number, result in _results(batches):
                    del unfinished[number]
                    moved()
                    yield jobs[number], result
        finally:
            batches.close()
            ledger.clear()

    def _map(self, dataset: Any, name: str, worker: _Worker, rows: int, actors: bool) -> Any:
        import ray.data

        options: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow", "num_cpus": 1}
        options["label_selector"] = nodes.label_selector()
        limit = self._connection.cpus

        # The dashboard names an operator after its function or class.
        def task(batch: pa.Table) -> pa.Table:
            return worker(batch)

        task.__name__ = name
        if not actors:
            return dataset.map_batches(
                task, compute=ray.data.TaskPoolStrategy(size=limit), **options
            )
        most = min(rows, limit or rows)
        cpus = sum(int(node["Resources"]["CPU"]) for node in nodes.data_nodes())
        now = max(1, min(most, cpus))
        pool = ray.data.ActorPoolStrategy(min_size=1, initial_size=now, max_size=most)
        actor = type(name, (), {"__call__": staticmethod(task)})
        return dataset.map_batches(actor, compute=pool, **options)


def _results(batches: Iterable[pa.Table]) -> Iterator[tuple[int, Any]]:
    for batch in batches:
        for results in batch["results"].to_pylist():
            for number, result in pickle.loads(results):
                if isinstance(result, SgtError):
                    raise result
                yield number, result


def _awaited(unfinished: Mapping[int, Job], ledger: Ledger) -> str:
    """The jobs that hold a step up, for people."""
    running = ledger.under_way(unfinished)
    names = [f"{unfinished[number].name} ({entry.worker})" for number, entry in running.items()]
    names = names or [job.name for job in unfinished.values()]
    more = f" and {len(names) - _NAMED_JOBS:,} more" if len(names) > _NAMED_JOBS else ""
    return ("" if running else "a worker to do ") + ", ".join(names[:_NAMED_JOBS]) + more
