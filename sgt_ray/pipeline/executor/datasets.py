"""Mapping a worker over rows with Ray Data.

A dataset's rows are jobs and their small results. Text and tokens go from storage to worker to
storage, and never enter the object store.
"""

import pickle
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from sgt_ray.pipeline.executor import nodes

T = TypeVar("T")

_ROOM_TO_GROW = 512


def mapped(
    name: str,
    worker: Callable[[bytes], T],
    rows: Sequence[bytes],
    cpus: int | None,
    rows_per_actor: int,
    gpus: int = 0,
    per_gpu: int = 1,
) -> Generator[T, None, None]:
    """Give what the worker makes of each row, as they finish.

    `rows_per_actor` is how many an actor holds at a time. With 0, tasks do the work instead. With
    `gpus`, there are `per_gpu` actors for each, on whichever nodes have GPUs.
    """
    import pyarrow as pa
    import ray.data

    dataset: Any = ray.data.from_items([{"jobs": r} for r in rows], override_num_blocks=len(rows))
    _configure(dataset.context)

    def task(batch: pa.Table) -> pa.Table:
        return pa.table({"results": [pickle.dumps(worker(r)) for r in batch["jobs"].to_pylist()]})

    # The dashboard names an operator after its function or class.
    task.__name__ = name
    function: Any = task
    compute: Any = ray.data.TaskPoolStrategy(size=cpus)
    if rows_per_actor or nodes.cluster_grows():
        function = type(name, (), {"__call__": staticmethod(task)})
        compute = _actor_pool(min(len(rows), cpus or len(rows)), rows_per_actor or 1)
    needs: dict[str, Any] = {"num_cpus": 1, "batch_size": None}
    if gpus:  # They ask for no CPU, as the build's actor pool may hold them all.
        dataset.context.execution_options.label_selector = nodes.gpu_label_selector()
        size = min(gpus * per_gpu, len(rows))
        needs = {"num_cpus": 0, "num_gpus": 1 / per_gpu, "batch_size": 1}
        compute = ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1)
    dataset = dataset.map_batches(function, compute=compute, batch_format="pyarrow", **needs)
    dataset.set_name(name)
    results = dataset.iter_batches(prefetch_batches=0, batch_size=None, batch_format="pyarrow")
    with closing(iter(results)) as batches:
        for batch in batches:
            yield from map(pickle.loads, batch["results"].to_pylist())


def _configure(context: Any) -> None:
    """Set up one dataset's context.

    A dataset has its own copy of the context, so a caller's other datasets stay as they are.
    """
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # A large shard may take hours.
    # Only here does it also reach the request that Ray Data sends the autoscaler. Without the
    # labels, that request is answered with GPU nodes once the CPU nodes run out.
    context.execution_options.label_selector = nodes.label_selector()
    # With one row to an actor, a pool's load never reaches the default of 1.75.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 1
    # A node may be lost while its actors start.
    context.max_consecutive_actor_init_deaths = _ROOM_TO_GROW


def _actor_pool(most: int, rows_per_actor: int) -> Any:
    """Give an actor for each CPU, and more as nodes join.

    Ray Data asks the autoscaler for twice what it has, one round at a time, and is refused whole
    where that is too much. Actors that wait for a CPU get all the nodes that there can be at once.
    """
    import ray.data

    cpus = sum(int(node["Resources"]["CPU"]) for node in nodes.data_nodes())
    grows = nodes.cluster_grows()
    first = max(1, min(most, cpus + _ROOM_TO_GROW if grows else cpus))
    return ray.data.ActorPoolStrategy(
        min_size=first if grows else 1,
        initial_size=first,
        max_size=most,
        max_tasks_in_flight_per_actor=rows_per_actor,
    )
