"""Times the training step on random tokens. It needs only torch and sgt_ray/training."""

import argparse
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from sgt_ray.training.batch import Batch
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.models.sgt import SgtShape, Transformer
from sgt_ray.training.step import Stepper, compile_parts, peak_flops

# The shape, seq_len and micro_batch of the configs in recipes/.
MODELS = {
    "tiny": (SgtShape(50257, 2, 64, 2, 256), 64, 2),
    "124m": (SgtShape(50257, 12, 768, 12, 3072), 1024, 16),
    "2.6b": (SgtShape(50257, 30, 2560, 20, 10240), 2048, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--batch", type=int, default=64, help="sequences in a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--activation-checkpointing", action="store_true")
    options = parser.parse_args()
    shape, seq_len, micro_batch = MODELS[options.model]

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device:
        model = Transformer(shape)
    if options.activation_checkpointing:
        model.recompute_layers()
    if device.type == "cuda" and not options.no_compile:
        compile_parts(model)
    stepper = Stepper(model, CrossEntropy(), options.micro_batch or micro_batch)
    batch = Batch(*torch.randint(shape.vocab_size, (2, options.batch, seq_len)))

    def seconds(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            stepper(batch, 1e-4)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds(2)  # To compile and warm up.
    rate = options.steps * batch.inputs.numel() / seconds(options.steps)

    print(f"{options.model} on {device.type}: {rate:,.0f} tokens/s")
    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name()}, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    if peak := peak_flops(device):
        print(f"MFU {rate * shape.flops_per_token(seq_len) / peak:.1%}")


if __name__ == "__main__":
    main()
