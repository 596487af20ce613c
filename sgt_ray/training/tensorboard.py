"""Metrics for TensorBoard, in OUTPUT/tensorboard."""

import shutil
import tempfile

from torch.utils.tensorboard import SummaryWriter

from sgt_ray import storage


class TensorBoardLog:
    def __init__(self, output: str, first_step: int) -> None:
        self._url = f"{output}/tensorboard"
        self._folder = self._url if storage.is_local(output) else tempfile.mkdtemp()
        # What a crashed run logged after its last checkpoint is about to be done again.
        self._writer = SummaryWriter(self._folder, purge_step=first_step + 1, flush_secs=10)

    def add(self, metrics: dict[str, float], upload: bool) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])
        if upload and self._folder != self._url:
            self._writer.flush()
            for name, file in storage.walk(self._folder).items():
                storage.copy(file, f"{self._url}/{name}")

    def close(self) -> None:
        self._writer.close()
        if self._folder != self._url:
            shutil.rmtree(self._folder)
