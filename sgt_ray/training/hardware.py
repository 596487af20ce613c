"""How training differs between a GPU and a CPU."""

import torch

from sgt_ray.errors import SgtError
from sgt_ray.training.config import TrainConfig

# Dense bf16 FLOP/s, from the makers' data sheets. The first match in the device's name counts.
_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "B200": 2250e12, "A100": 312e12}


def device_for(config: TrainConfig) -> torch.device:
    if config.device == "gpu" and not torch.cuda.is_available():
        raise SgtError("The config has `device: gpu`, and torch sees no GPU.")
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    return torch.device(f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def gains_by_compiling(device: torch.device) -> bool:
    return device.type == "cuda"


def width_multiple(device: torch.device) -> int:
    """What rows of varying length are padded to. A GPU's attention plans anew for each length."""
    return 1 if compute_dtype(device) == torch.float32 else 64


def peak_flops(device: torch.device, given_tflops: float | None) -> float | None:
    if given_tflops:
        return given_tflops * 1e12
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for card, flops in _PEAK_FLOPS.items() if card in name), None)
