"""Running a step's jobs on Ray Data, in the process that is connected to Ray.

A dataset's rows are jobs and their small results. Text and tokens go from storage to worker to
storage, and never enter the object store. Jobs and results pass through here still pickled.
"""

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sgt_ray import storage
from sgt_ray.cluster import Note
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor import metrics, nodes
from sgt_ray.pipeline.executor.ledger import Ledger
from sgt_ray.progress import watching
from sgt_ray.storage import retry

_MAX_DEATHS = 3
_MAX_LOST_NODES = 20
_ROOM_TO_GROW = 512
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
    """A worker that went down with its node, as spot instances do, says nothing about the job."""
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
        with (
            _relaying(ledger, note),
            watching(step.name, lambda: _awaited(dict(unfinished), ledger), note) as moved,
        ):
            for batch in batches:
                for results in batch["results"].to_pylist():
                    for number, result in pickle.loads(results):
                        del unfinished[number]
                        moved()
                        yield number, result
    finally:
        batches.close()
        ledger.clear()


@contextmanager
def _relaying(ledger: Ledger, note: Note) -> Iterator[None]:
    """Pass on what the workers say, at most once a minute."""
    over = threading.Event()

    def relay() -> None:
        said = ""
        while not over.wait(2):
            if (text := ledger.latest_note()) not in ("", said):
                note(said := text)
                over.wait(60)

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _dataset(step: Step) -> Any:
    import pyarrow as pa
    import ray.data

    items = [{"jobs": row} for row in step.rows]
    dataset: Any = ray.data.from_items(items, override_num_blocks=len(items))
    _configure(dataset.context)
    worker = step.worker

    def task(batch: pa.Table) -> pa.Table:
        return pa.table({"results": [pickle.dumps(worker(r)) for r in batch["jobs"].to_pylist()]})

    # The dashboard names an operator after its function or class.
    task.__name__ = step.name
    function: Any = task
    compute: Any = ray.data.TaskPoolStrategy(size=step.max_cpus)
    if step.actors or nodes.cluster_grows():
        function = type(step.name, (), {"__call__": staticmethod(task)})
        compute = _actor_pool(min(len(items), step.max_cpus or len(items)))
    options = {"batch_size": None, "batch_format": "pyarrow", "num_cpus": 1}
    dataset = dataset.map_batches(function, compute=compute, **options)
    dataset.set_name(step.name)
    return dataset


def _configure(context: Any) -> None:
    """A dataset has its own copy of the context, so a caller's other datasets stay as they are."""
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # A large shard may take hours.
    # Only here does it also reach the request that Ray Data sends the autoscaler. Without the
    # labels, that request is answered with GPU nodes once the CPU nodes run out.
    context.execution_options.label_selector = nodes.label_selector()
    # With one row to an actor, a pool's load never reaches the default of 1.75.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 1
    # A node may be lost while its actors start.
    context.max_consecutive_actor_init_deaths = _ROOM_TO_GROW


def _actor_pool(most: int) -> Any:
    """An actor for each CPU, and more as nodes join.

    Ray Data asks the autoscaler for twice what it has, one round at a time, and is refused whole
    where that is too much. Actors that wait for a CPU get all the nodes that there can be at once.
    """
    import ray.data

    cpus = sum(int(node["Resources"]["CPU"]) for node in nodes.data_nodes())
    grows = nodes.cluster_grows()
    first = max(1, min(most, cpus + _ROOM_TO_GROW * grows))
    return ray.data.ActorPoolStrategy(
        min_size=first if grows else 1,
        initial_size=first,
        max_size=most,
        max_tasks_in_flight_per_actor=1,  # A queued row would wait while other CPUs are idle.
    )


def _awaited(unfinished: Mapping[int, str], ledger: Ledger) -> str:
    """The jobs that hold a step up, for people."""
    running = ledger.under_way(unfinished)
    names = [f"{unfinished[number]} ({entry.worker})" for number, entry in running.items()]
    names = names or list(unfinished.values())
    more = f" and {len(names) - _NAMED_JOBS:,} more" if len(names) > _NAMED_JOBS else ""
    return ("" if running else "a worker to do ") + ", ".join(names[:_NAMED_JOBS]) + more
