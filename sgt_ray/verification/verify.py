"""Checking that an output is what its manifest says, and what a build promises."""

import os
from dataclasses import dataclass, field

from sgt_ray import storage
from sgt_ray.blocks.manifest import TOKENIZER
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.reader import as_url, split_of
from sgt_ray.errors import explaining_os_errors
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe
from sgt_ray.verification.leaks import LeakFinder
from sgt_ray.verification.retrace import changed_by_retired_rules, check_sample
from sgt_ray.verification.split_check import SplitCheck, read_checked

_ON_DAMAGE = "Running the build again mends a missing or damaged block."
_ON_LEAKS = (
    "A leak makes the val loss look better than it is. The blocks can still be trained on. For a "
    "val split that is held out, build again with --overwrite."
)


@dataclass
class Verdict:
    """A verdict is what `verify` found."""

    output: str
    blocks: int
    tokens: int
    sampled: int = 0
    faults: list[str] = field(default_factory=list)
    """A line for each fault, which starts with the file's name."""
    stages: dict[str, int] = field(default_factory=dict)
    """The tokens of each stage, by name."""
    leaks: int = 0
    """How many of the faults are blocks of train that hold documents of val."""
    not_sampled: list[str] = field(default_factory=list)
    """The sources whose text was changed by a version of `mask_pii` that is retired."""

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        if self.faults:
            advice = [_ON_DAMAGE] if len(self.faults) > self.leaks else []
            if self.leaks:
                advice.append(_ON_LEAKS)
            return "\n".join([*self.faults, f"{len(self.faults)} fault(s). {' '.join(advice)}"])
        sampled = f", and {self.sampled:,} documents equal their sources" if self.sampled else ""
        whole = f"OK: {self.tokens:,} tokens in {self.blocks:,} block(s) are sound{sampled}."
        stages = (f"{name}: {n:,} tokens, at the stage's shares" for name, n in self.stages.items())
        skipped = (
            f"{name}: not sampled, since an earlier version of `mask_pii` changed its text."
            for name in self.not_sampled
        )
        return "\n".join([*stages, *skipped, whole])


def verify(
    output: str | os.PathLike[str],
    sample: int = 0,
    *,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    quiet: bool = True,
) -> Verdict:
    """Read every file of an output, and compare `sample` documents with their sources.

    That runs the sources' transforms. `recipe` says where they are, if the output has moved.
    """
    recipe = recipe if isinstance(recipe, Recipe | None) else Recipe.load(recipe)
    url = as_url(output)
    build = OpenedBuild(url)
    manifest = build.manifest
    verdict = Verdict(url, len(manifest.blocks), sum(block.tokens for block in manifest.blocks))
    verdict.stages = {stage.name: stage.tokens for stage in manifest.stages}

    def fault(name: str, problem: str) -> None:
        build.refuse_if_rebuilt(name)
        verdict.faults.append(f"{url}/{name}: {problem}")

    with explaining_os_errors(), Progress(quiet).step("verify", verdict.tokens) as step:
        files = storage.walk(build.root)
        for name in sorted(files.keys() - manifest.checksums.keys()):
            if name.startswith(("train/block_", "val/block_")):
                fault(name, "is not in the manifest, so it belongs to another build")
        sound = {
            name: read_checked(files, name, sha, fault) for name, sha in manifest.files.items()
        }
        splits = {split: split_of(build, split) for split in sorted(manifest.splits, reverse=True)}
        can_compare = "val" in splits and sound[TOKENIZER]
        leak_finder = LeakFinder(splits["val"].tokenizer(), manifest) if can_compare else None
        checks = {
            name: SplitCheck(blocks, files, fault, leak_finder) for name, blocks in splits.items()
        }
        for check in checks.values():
            check.run(lambda tokens: step.advance(tokens, tokens))
        for name, count in checks["train"].leaks.items():
            fault(name, f"a leak: it shares {count} document(s) with val")
            verdict.leaks += 1
    if sample and verdict.ok:
        with explaining_os_errors():
            own = [check.blocks for check in checks.values() if not check.is_borrowed]
            verdict.sampled = check_sample(own, sample, recipe, fault)
            verdict.not_sampled = changed_by_retired_rules(manifest)
    return verdict
