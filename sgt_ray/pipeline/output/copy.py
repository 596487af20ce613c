"""The copy step: another output's blocks into this one, byte for byte."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from sgt_ray import storage
from sgt_ray.blocks.manifest import Block, index_name
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.published import paths_in, public_index
from sgt_ray.pipeline.executor import Executor
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.pipeline.output.sink import Delivery, Sink
from sgt_ray.progress import Progress


@dataclass(frozen=True)
class Copy:
    """This worker copies a block and its index from another output."""

    origin: OpenedBuild
    sink: Sink
    receipts: Receipts

    def __call__(self, block: Block) -> tuple[Block, Delivery]:
        index, durable = self.origin.read(index_name(block.name)), self.sink.writes_in_place
        if self.sink.is_shared:
            index = public_index(index, paths_in(self.origin.manifest.recipe))
            block = block.model_copy(update={"index_sha256": hashlib.sha256(index).hexdigest()})
        self.receipts.write(block, {})  # So that no crash leaves a whole block that must be redone.
        with self.sink.staging() as folder:
            storage.write(f"{folder}/{index_name(block.name)}", index, durable=durable)
            with storage.create(f"{folder}/{block.name}", durable=durable) as file:
                for chunk in self.origin.chunks(block.name):
                    file.write(chunk)
            delivery = self.sink.deliver(folder, block.checksums)
        if delivery.in_place:
            self.receipts.write(block, delivery.in_place)
        return block, delivery

    def run(
        self, blocks: Sequence[Block], executor: Executor, progress: Progress
    ) -> dict[str, Block]:
        written: dict[str, Block] = {}
        if not blocks:
            return written
        executor.connect()
        tokens = sum(block.tokens for block in blocks)
        with self.sink.accepting() as accept, progress.step("copy", tokens) as step:
            for _, (block, delivery) in executor.run("copy", self, [[block] for block in blocks]):
                written[block.name] = block
                accept(delivery)
                step.advance(block.tokens, block.tokens)
        return written
