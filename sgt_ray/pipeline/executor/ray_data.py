"""Running a step's jobs on Ray Data.

A dataset's rows are jobs and their small results. Text and tokens go from storage to worker to
storage, and never enter the object store.
"""

import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from sgt_ray import storage
from sgt_ray.cluster import Connection, real_home
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor import nodes
from sgt_ray.progress import Progress

_MAX_ATTEMPTS = 3


class Job(Protocol):
    @property
    def name(self) -> str: ...


J = TypeVar("J", bound=Job)
R = TypeVar("R")


@dataclass(frozen=True)
class _Worker:
    """Runs a row's jobs.

    Ray starts a row again, without limit, whenever its worker dies. So a ledger in Ray's key-value
    store counts each job's attempts, and keeps its result once it has one.
    """

    work: Callable[[Any], Any]
    access: nodes.Access
    ledger: str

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
        from ray.experimental import internal_kv as store

        key = f"{self.ledger}/{number}"
        entry = store._internal_kv_get(key)
        attempts, results = pickle.loads(entry) if entry else (0, [])
        if results:
            return results[0]
        if attempts >= _MAX_ATTEMPTS:
            raise SgtError(
                f"{job.name} has killed its worker {attempts} times, so the build stops. The usual "
                "cause is memory: give each CPU more of it (use fewer with --cpus), or lower "
                "`max_line_bytes` or `block_tokens`. Finished work is kept."
            )
        store._internal_kv_put(key, pickle.dumps((attempts + 1, [])))
        with explaining_os_errors():
            self.access.take()
            result = storage.retrying(self.work)(job)
        store._internal_kv_put(key, pickle.dumps((attempts + 1, [result])))
        return result


class Executor:
    """Runs steps, and starts or joins Ray when the first one needs it."""

    def __init__(
        self, connection: Connection, access: nodes.Access, progress: Progress, cleanup: ExitStack
    ) -> None:
        self._connection, self._access = connection, access
        self._progress, self._cleanup = progress, cleanup
        self._connected = False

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
        from ray.experimental import internal_kv as store

        jobs: list[J] = []
        items = []
        for row in rows:
            items.append({"jobs": pickle.dumps(list(enumerate(row, len(jobs))))})
            jobs += row
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        del items
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = -1  # A large shard may take hours.

        ledger = f"sgt-ray/{uuid.uuid4().hex}"
        dataset = self._map(dataset, name, _Worker(work, self._access, ledger), len(rows), actors)
        dataset.set_name(name)
        batches = iter(
            dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        )
        try:
            for batch in batches:
                for results in batch["results"].to_pylist():
                    for number, result in pickle.loads(results):
                        if isinstance(result, SgtError):
                            raise result
                        yield jobs[number], result
        finally:
            batches.close()
            store._internal_kv_del(ledger, del_by_prefix=True)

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
