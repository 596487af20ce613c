"""Times a config's training step on random tokens, and says where the time goes. It needs no Ray.

Alone, it takes one worker's share of the batch. Under torchrun, each process is a worker.
"""

import argparse
import gc
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).parent.parent))

from sgt_ray.errors import SgtError
from sgt_ray.training import TrainConfig, hardware
from sgt_ray.training.batch import IGNORE, Batch
from sgt_ray.training.data.loader import rank_rows
from sgt_ray.training.distributed.ranks import rank_and_world
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.memory import fit_to_memory
from sgt_ray.training.models import Architecture
from sgt_ray.training.models.from_config import architecture_of
from sgt_ray.training.prepare_model import prepare_model
from sgt_ray.training.run.start import find_origin
from sgt_ray.training.transformers_library import explaining_errors, transformers

_WARM_UP_STEPS = 2
_DOCUMENT_TOKENS = 1000
_ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# The first pattern that a kernel's name matches gives its kind.
_KINDS = {
    "communication": r"nccl|c10d|gloo",
    "compiled": r"^triton_(poi|red|per)",
    "attention": r"attention|sdpa|flash|fmha|flex",
    "matrix products": r"gemm|nvjet|cutlass|xmma|splitk|mm$",
    "optimizer and clipping": r"adam|multi_tensor|foreach",
    "copies and casts": r"copy|memcpy|memset|fill|zero",
    "other": r"",
}


def random_batch(config: TrainConfig, vocab_size: int, rows: int) -> Batch:
    size = rows, config.seq_len
    inputs, labels = torch.randint(vocab_size, (2, *size))
    if config.objective == "mlm":
        labels[torch.rand(size) > config.mlm.mask_prob] = IGNORE
    starts = torch.rand(size) < 1 / _DOCUMENT_TOKENS
    batch = Batch(inputs, labels)
    return batch.with_segments(starts) if config.document_mask else batch


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def profile(step: Callable[[], object], device: torch.device) -> list[str]:
    """Give the share of one step's busy time for each kind of kernel, with its largest."""
    with torch.profiler.profile() as profiler:
        step()
        now(device)
    kernels: dict[str, Counter[str]] = {kind: Counter() for kind in _KINDS}
    for event in profiler.events():
        if device.type == "cuda":
            took = event.device_time_total if event.device_type == DeviceType.CUDA else 0
        else:
            took = event.self_cpu_time_total
        if took and not event.is_user_annotation:
            kind = next(
                kind for kind, name in _KINDS.items() if re.search(name, event.name.lower())
            )
            kernels[kind][event.name] += took
    busy = sum(some.total() for some in kernels.values())
    lines = [f"Kernels are busy for {busy / 1e6:.3f} s of a step:"]
    for kind, some in sorted(kernels.items(), key=lambda item: -item[1].total()):
        lines += [f"{some.total() / busy:7.1%}  {kind}"] if some else []
        lines += [f"{took / busy:13.1%}  {name:.80}" for name, took in some.most_common(3)]
    return lines


def time_ours(
    config: TrainConfig, architecture: Architecture, device: torch.device, steps: int
) -> tuple[float, int, list[str]]:
    """Give the seconds of a step, the micro-batch, and what else there is to say."""
    loss = CrossEntropy(config.z_loss, has_few_targets=config.objective == "mlm")
    stepper = prepare_model(config, architecture, loss, device)
    batch_of = partial(random_batch, config, architecture.vocab_size)
    lines = fit_to_memory(stepper, config, batch_of)
    step = partial(stepper, batch_of(config.global_batch // rank_and_world()[1]), 1e-5)
    for _ in range(_WARM_UP_STEPS):
        step()
    started = now(device)
    for _ in range(steps):
        step()
    seconds = (now(device) - started) / steps
    if device.type == "cuda":
        lines.append(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    return seconds, stepper.micro_batch, lines + profile(step, device)


def time_trainer(
    config: TrainConfig,
    architecture: Architecture,
    device: torch.device,
    steps: int,
    micro_batch: int,
) -> tuple[float, float]:
    """Give the tokens and seconds of a step of transformers' Trainer, on the same model."""
    library, ends = transformers(), []

    class Clock(library.TrainerCallback):  # type: ignore[name-defined]
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            ends.append(now(device))

    model = architecture.from_weights(dict(architecture.first_weights())).to_transformers(
        config.seq_len
    )
    model.config.use_cache = False
    passes = -(-config.global_batch // micro_batch)
    rows = random_batch(config, architecture.vocab_size, micro_batch * passes).inputs
    is_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        arguments = library.TrainingArguments(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=passes,
            max_steps=_WARM_UP_STEPS + steps,
            learning_rate=1e-5,
            bf16=is_gpu,
            torch_compile=is_gpu,
            use_cpu=not is_gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = library.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(library.PrinterCallback)
        trainer.train()
    return rows.numel(), (ends[-1] - ends[_WARM_UP_STEPS - 1]) / steps


def compare_with_trainer(
    config: TrainConfig,
    architecture: Architecture,
    device: torch.device,
    steps: int,
    ours: float,
    size: int,
) -> str:
    """It starts at our micro-batch, and takes smaller ones until one fits."""
    for micro_batch in sorted({size, *(2**n for n in range(size.bit_length()))}, reverse=True):
        gc.collect()
        torch.compiler.reset()
        torch.cuda.empty_cache()
        try:
            tokens, seconds = time_trainer(config, architecture, device, steps, micro_batch)
        except torch.OutOfMemoryError:
            continue
        return (
            f"Trainer, {micro_batch} sequences at a time: {tokens / seconds:,.0f} tokens/s. "
            f"Ours is {ours * seconds / tokens:.2f}x as fast."
        )
    return "Trainer runs out of memory with one sequence at a time."


@contextmanager
def attending_by(kernel: str) -> Iterator[None]:
    with explaining_errors(f"--attention {kernel}"), sdpa_kernel(_ATTENTION[kernel]):
        yield


def join_workers(config: TrainConfig) -> torch.device:
    if "RANK" not in os.environ:
        return hardware.device_for(config)
    if (device := hardware.device_for(config)).type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a training config. Its data is not read")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--vocab-size", type=int, default=50_257, help="for a new model")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--attention", choices=_ATTENTION, help="by default, torch chooses")
    parser.add_argument("--trainer", action="store_true", help="time transformers' Trainer too")
    options = parser.parse_args(arguments)
    config = TrainConfig.load(options.config, options.set)
    if options.trainer and ("RANK" in os.environ or config.objective == "mlm"):
        parser.error("--trainer is for a causal LM in one process")

    if options.steps < 1:
        parser.error("--steps must be 1 or more")

    device = join_workers(config)
    rank, world = rank_and_world()
    rows = rank_rows(config.global_batch, 0, config.workers or world).stop
    config = config.model_copy(update={"global_batch": rows * world})
    if config.model:
        architecture = architecture_of(config, options.vocab_size)
    else:
        architecture = find_origin(config.init_from or config.branch_from or "")[0].architecture
    with attending_by(options.attention) if options.attention else nullcontext():
        seconds, micro_batch, lines = time_ours(config, architecture, device, options.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank:
        return

    rate = rows * config.seq_len / seconds
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{options.config.name} on {world} x {name}, torch {torch.__version__}")
    print(f"{rate:,.0f} tokens/s for each worker, and {seconds:.3f} s a step")
    if peak := hardware.peak_flops(device, config.peak_tflops):
        print(f"MFU {rate * architecture.flops_per_token(config.seq_len) / peak:.1%}")
    if world < (config.workers or 1):
        print(f"That is one of {config.workers} workers alone, without sharding or traffic.")
    print(*lines, sep="\n", flush=True)
    if options.trainer:
        print(
            compare_with_trainer(
                config, architecture, device, options.steps, rate, min(micro_batch, rows)
            )
        )


if __name__ == "__main__":
    try:
        main()
    except SgtError as error:
        sys.exit(f"error: {error}")
