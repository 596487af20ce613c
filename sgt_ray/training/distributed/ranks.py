"""Several workers: what they tell each other, and a model that is sharded among them."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sgt_ray.training.models import LanguageModel

T = TypeVar("T")


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def from_each_rank(value: T, world: int, group: Any = None) -> list[T]:
    values: list[Any] = [value] * world
    if world > 1:
        dist.all_gather_object(values, value, group)
    return values


def in_lockstep(items: Iterable[T], filler: T, device: torch.device) -> Iterator[T]:
    """This rank's items, and then `filler` for as long as another rank has any.

    A sharded model runs only when all ranks call it.
    """
    own = list(items)
    most = torch.tensor(len(own), device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return chain(own, repeat(filler, int(most) - len(own)))


def shard(model: LanguageModel, device: torch.device) -> None:
    """With FSDP2. Each rank keeps some rows of every weight, and gathers a layer to run it."""
    from torch.distributed.fsdp import (
        MixedPrecisionPolicy,
        fully_shard,
        register_fsdp_forward_method,
    )

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    dtype = torch.bfloat16 if device.type == "cuda" else None
    # The rotation's angles are inputs of a layer, and need their precision.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    register_fsdp_forward_method(model, "hidden")


def is_sharded(model_or_tensor: object) -> bool:
    return hasattr(model_or_tensor, "to_local") or hasattr(model_or_tensor, "reshard")


def own_rows(tensor: Any) -> Tensor:
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def placed_like(weight: Tensor, whole: Tensor) -> Tensor:
    """On the weight's device, and sharded as it is. A single number stays whole."""
    if not (is_sharded(weight) and whole.dim()):
        return whole.to(weight.device)
    placed, (rank, world) = torch.zeros_like(weight), rank_and_world()
    rows = -(-len(whole) // world)
    own_rows(placed).copy_(whole[rank * rows : (rank + 1) * rows])
    return placed
