"""How training differs between a GPU and a CPU."""

import ctypes
from typing import NamedTuple

import torch

from sgt_ray.errors import SgtError
from sgt_ray.training.config import TrainConfig

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Card(NamedTuple):
    """These are a GPU's figures from its maker's data sheet."""

    flops: float
    """A second, dense, in bf16."""
    bytes: float


# The first match in a device's name counts.
CARDS = {
    "H100 PCIe": Card(756e12, 80e9),
    "H100 NVL": Card(835e12, 94e9),
    "H100": Card(989e12, 80e9),
    "H200": Card(989e12, 141e9),
    "B200": Card(2250e12, 180e9),
    "A100": Card(312e12, 80e9),
    "A100-40GB": Card(312e12, 40e9),
    "L40S": Card(362e12, 48e9),
    "RTX 4090": Card(165e12, 24e9),
}


def device_for(config: TrainConfig) -> torch.device:
    if config.device == "gpu" and not torch.cuda.is_available():
        raise SgtError("The config has `device: gpu`, and torch sees no GPU.")
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    return torch.device(f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """Older GPUs, such as the T4 and V100, have no bf16."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def compiling_pays(device: torch.device) -> bool:
    return device.type == "cuda"


def width_multiple(device: torch.device) -> int:
    """What rows of varying length are padded to. A GPU's attention plans anew for each length."""
    return 1 if compute_dtype(device) == torch.float32 else 64


def peak_flops(device: torch.device, given_tflops: float | None) -> float | None:
    if given_tflops:
        return given_tflops * 1e12
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((card.flops for known, card in CARDS.items() if known in name), None)


def use_cores(count: int | None = None) -> None:
    """Set up a process that is only for running models. By default it uses torch's usual count."""
    torch.set_num_threads(count or torch.get_num_threads())
    # glibc hands large tensors back to the kernel at once. On a CPU, faulting them in again takes
    # half of a small model's step.
    if not torch.cuda.is_available() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
