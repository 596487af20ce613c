"""The loop as a Ray Train job. No other training module imports Ray."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sgt_ray import storage
from sgt_ray.cluster import Connection, Note, refuse_job_folder
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.progress import Progress
from sgt_ray.storage import retry
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import FOR_RESUMING, Checkpoint
from sgt_ray.training.checkpoints.state import Damaged
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.loader import rank_rows
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.run.setup import Run

# A worker's report waits until the controller has polled for the one before, by default for 2 s.
_PROMPT_POLLING = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25"}
# glibc hands large tensors back to the kernel at once. On a CPU, faulting them in again takes half
# of a small model's step.
_KEEP_MEMORY = {
    "env_vars": {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
}


def train_on_ray(config: TrainConfig, connection: Connection) -> tuple[Checkpoint, list[str]]:
    """Train to the end, starting again from the last checkpoint when a worker dies.

    It gives the last checkpoint, and the remarks for a summary.
    """
    progress = Progress()
    refuse_job_folder(output=config.output)
    with explaining_os_errors():
        # The driver may be a small head. The workers, which load the tensors, check them.
        run = Run.prepare(config, check_tensors=False)
        rank_rows(run.config.global_batch, 0, config.workers or 1)
        start, faults = run.start, {}
        if start.resumed and run.is_finished:  # Then no worker would start.
            try:
                start.resumed.check_in_place(FOR_RESUMING)
            except Damaged as damage:
                faults[start.resumed.url] = damage.fault
            else:
                for fault in start.choice.faults.values():
                    progress.note(fault)
                progress.note(run.why_finished)
                return start.resumed, run.remarks
        with storage.lock(f"{config.output}/.sgt-lock") as held:
            if not held:
                raise SgtError(f"Another run is writing {config.output}.")
            history.mark(faults)
            urls = [config.data, config.output, config.init_from, config.branch_from]
            urls.append(config.validation_data)
            if isinstance(start.weights, Pretrained) and not os.path.isabs(start.weights.place):
                urls.append(f"hf://{start.weights.place}")
            # So that a restart does not run on into a stage that was added meanwhile.
            ending = {} if config.reads_rows else {"steps": run.steps, "epochs": None}
            settled, size = config.model_copy(update=ending), (run.steps, run.config.global_batch)
            with connection.open(progress.note) as link:
                environment = {**storage.worker_environment(filter(None, urls)), **link.environment}
                cluster = connection.cpus, link.is_private, environment
                list(link.stream(_fit_with_restarts, settled, *size, *cluster))
        return Checkpoint.open(config.output), run.remarks


def _fit_with_restarts(
    note: Note,
    config: TrainConfig,
    steps: int,
    global_batch: int,
    cpus: int | None,
    is_private: bool,
    environment: Mapping[str, str],
) -> Iterator[None]:
    """Ray's own restarts would also repeat a user's mistake or a non-finite loss."""
    from ray.train import RunConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    os.environ.update(_PROMPT_POLLING | dict(environment))
    retry.send_notes_to(note)
    scaling = _scaling(config, cpus, is_private, note)
    rank_rows(global_batch, 0, scaling.num_workers)
    note(
        f"Training for {steps:,} steps on {scaling.num_workers} "
        f"{'GPU' if scaling.use_gpu else 'CPU'} worker(s)."
    )

    # Ray Train keeps its own notes there, and checks that all the nodes share it.
    path, files = storage.for_pyarrow(f"{config.output}/ray", environment)
    options = {"storage_path": path, "storage_filesystem": files}
    options["worker_runtime_env"] = {} if scaling.use_gpu else _KEEP_MEMORY
    failures, last = 0, history.usable(config.output)[:1]
    with _relay(note) as workers_note:

        def work() -> None:  # A closure, because Ray shows `train_loop_config` in its dashboard.
            _work(config, environment, scaling.resources_per_worker["CPU"], workers_note)

        while True:
            run_config = RunConfig(name=f"sgt-{uuid.uuid4().hex[:8]}", **options)
            try:
                TorchTrainer(work, scaling_config=scaling, run_config=run_config).fit()
                break
            except SystemExit:  # Ray Train answers Ctrl-C by exiting as if all were well.
                raise KeyboardInterrupt from None
            except TrainingFailedError as error:
                for failure in getattr(error, "worker_failures", {}).values():
                    if isinstance(failure, SgtError):
                        raise failure from None
                before, last = last, history.usable(config.output)[:1]
                failures = failures + 1 if last == before else 1
                if failures > config.max_restarts:
                    raise SgtError(
                        f"Training failed {failures} time(s) in a row:\n{error}"
                    ) from None
                start = "the newest sound checkpoint" if last else config.branch_from or "step 0"
                note(f"A worker failed. Restarting from {start}.")
    yield


def _work(
    config: TrainConfig, environment: Mapping[str, str], threads: int, note: Callable[[str], None]
) -> None:
    import ray.train.torch
    import torch

    from sgt_ray.training.loop import run_on_this_rank

    os.environ.update(environment)
    retry.send_notes_to(note)
    torch.set_num_threads(threads)
    with explaining_os_errors():
        run_on_this_rank(config, ray.train.torch.get_device(), ray.train.report, note)


def _scaling(config: TrainConfig, cpus: int | None, is_private: bool, note: Note) -> Any:
    import ray.train

    gpus = int(ray.cluster_resources().get("GPU", 0))
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    use_gpu = config.device == "gpu" or (config.device == "auto" and gpus > 0)
    kind, have = ("GPU", gpus) if use_gpu else ("CPU", sum(sizes))
    workers = config.workers or (max(gpus, 1) if use_gpu else 1)
    if workers > have:
        shortage = f"Training needs {workers} {kind}(s), and Ray has {have}."
        if is_private:
            raise SgtError(f"{shortage} Change `workers` or `device`.")
        if config.device == "auto" or not config.workers:
            raise SgtError(f"{shortage} To wait for a cluster to grow, set `device` and `workers`.")
        note(f"{shortage} Waiting for more to join.")
    threads = 1 if use_gpu else max(min(max(sizes), (cpus or have) // workers), 1)
    resources = {"CPU": threads} if not use_gpu else {"CPU": 1, "GPU": 1}
    return ray.train.ScalingConfig(
        num_workers=workers, use_gpu=use_gpu, resources_per_worker=resources
    )


@contextmanager
def _relay(note: Note) -> Iterator[Callable[[str], None]]:
    """Gives a function with which a worker writes to our terminal."""
    from ray.util.queue import Queue

    queue = Queue(actor_options={"num_cpus": 0, "label_selector": _this_node()})

    def show() -> None:
        for text in iter(queue.get, None):
            note(text)

    printer = threading.Thread(target=show, daemon=True)
    printer.start()
    try:
        yield queue.put
    finally:
        queue.put(None)
        printer.join()


def _this_node() -> dict[str, str]:
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
