"""Running a step's jobs on Ray Data, in the process that is connected to Ray.

A dataset's rows are jobs and their small results. Text and tokens go from storage to worker to
storage, and never enter the object store. Jobs and results pass through here still pickled.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sgt_ray import storage
from sgt_ray.cluster import Note
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor import metrics, nodes
from sgt_ray.pipeline.executor.ledger import Ledger
from sgt_ray.progress import watching

_MAX_ATTEMPTS = 3
_NAMED_JOBS = 4


@dataclass
class Worker:
    """Runs a row's jobs."""

    work: bytes
    access: nodes.Access
    ledger: Ledger = field(default_factory=Ledger)

    @cached_property
    def _work(self) -> Callable[[Any], Any]:
        return storage.retrying(pickle.loads(self.work))

    def __call__(self, row: bytes) -> list[tuple[int, bytes]]:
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
            result = pickle.dumps(self._work(job))
        self.ledger.write(number, entry._replace(result=result))
        return result


@dataclass(frozen=True)
class Step:
    name: str
    worker: Worker
    rows: list[bytes]
    """Each a list of jobs with their numbers."""
    job_names: list[str]
    actors: bool
    max_cpus: int | None


def prepare(note: Note, to_prove: nodes.Access | None) -> Iterator[None]:
    import ray.data  # noqa: F401

    metrics.register()
    if to_prove:
        nodes.prove(to_prove)
    if not nodes.data_nodes():
        note("The cluster has no CPU workers yet. The build waits for them.")
    yield


def run(note: Note, step: Step) -> Iterator[tuple[int, bytes]]:
    """Each job's number with its result, as they finish."""
    ledger, unfinished = step.worker.ledger, dict(enumerate(step.job_names))
    options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 0}
    batches = iter(_dataset(step).iter_batches(**options))
    try:
        with watching(step.name, lambda: _awaited(dict(unfinished), ledger), note) as moved:
            for batch in batches:
                for results in batch["results"].to_pylist():
                    for number, result in pickle.loads(results):
                        del unfinished[number]
                        moved()
                        yield number, result
    finally:
        batches.close()
        ledger.clear()


def _dataset(step: Step) -> Any:
    import pyarrow as pa
    import ray.data

    worker, rows = step.worker, len(step.rows)
    items = [{"jobs": row} for row in step.rows]
    dataset: Any = ray.data.from_items(items, override_num_blocks=rows)
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = -1  # A large shard may take hours.

    def task(batch: pa.Table) -> pa.Table:
        return pa.table({"results": [pickle.dumps(worker(r)) for r in batch["jobs"].to_pylist()]})

    # The dashboard names an operator after its function or class.
    task.__name__ = step.name
    function: Any = task
    compute: Any = ray.data.TaskPoolStrategy(size=step.max_cpus)
    if step.actors:
        most = min(rows, step.max_cpus or rows)
        cpus = sum(int(node["Resources"]["CPU"]) for node in nodes.data_nodes())
        now = max(1, min(most, cpus))
        compute = ray.data.ActorPoolStrategy(min_size=1, initial_size=now, max_size=most)
        function = type(step.name, (), {"__call__": staticmethod(task)})
    dataset = dataset.map_batches(
        function,
        compute=compute,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=1,
        label_selector=nodes.label_selector(),
    )
    dataset.set_name(step.name)
    return dataset


def _awaited(unfinished: Mapping[int, str], ledger: Ledger) -> str:
    """The jobs that hold a step up, for people."""
    running = ledger.under_way(unfinished)
    names = [f"{unfinished[number]} ({entry.worker})" for number, entry in running.items()]
    names = names or list(unfinished.values())
    more = f" and {len(names) - _NAMED_JOBS:,} more" if len(names) > _NAMED_JOBS else ""
    return ("" if running else "a worker to do ") + ", ".join(names[:_NAMED_JOBS]) + more
