"""Running the steps' jobs on Ray."""

from sgt_ray.pipeline.executor.steps import Executor

__all__ = ["Executor"]
