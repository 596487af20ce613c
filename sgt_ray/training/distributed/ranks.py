"""What the workers tell each other, and each one's share of a tensor."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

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


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_rows(tensor: Any) -> Tensor:
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def fill(tensor: Tensor, whole: Tensor) -> None:
    """Copy into a tensor all of `whole` or, if it is sharded, this rank's rows."""
    if is_sharded(tensor):
        rank, world = rank_and_world()
        rows = -(-len(whole) // world)
        whole = whole[rank * rows : (rank + 1) * rows]
    own_rows(tensor).copy_(whole)
