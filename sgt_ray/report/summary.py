"""The table with which a build ends."""

from typing import TYPE_CHECKING

from sgt_ray import terminal
from sgt_ray.blocks.manifest import MATCHES, REJECTS, Manifest
from sgt_ray.sources.choosing import REASONS

if TYPE_CHECKING:
    from sgt_ray.pipeline.build import Built


def summarize(built: "Built") -> str:
    manifest = built.manifest
    train = manifest.splits["train"]
    rows, notes = [], []
    for name, source in manifest.sources.items():
        used = source.used
        shares = f"{source.target_share:.2%}", f"{used.tokens / train.tokens:.2%}"
        rows.append(
            [name, f"{used.documents:,}", f"{used.tokens:,}", *shares, f"{source.epochs:.2f}"]
        )
        if 0 < source.shards_read < source.shards:
            notes.append(
                f"{name}: read {source.shards_read:,} of {source.shards:,} shards. "
                "Its epochs are over those."
            )
        notes += [
            f"{name}: did not read {count:,} file(s) {REASONS[why]}."
            for why, count in source.files_left_out.items()
        ]
        if source.skipped:
            reasons = ", ".join(f"{count:,} {why}" for why, count in source.skipped.items())
            notes.append(f"{name}: left out {reasons}.")
        if source.changed:
            changes = ", ".join(f"{key} {count:,}" for key, count in source.changed.items())
            notes.append(f"{name}: documents changed by {changes}.")
    rows.append(["total", f"{train.documents:,}", f"{train.tokens:,}", "", "", ""])
    if bos := manifest.recipe.get("bos_token"):
        notes.append(f"Every document starts with {bos}.")
    if eos := manifest.recipe.get("eos_token"):
        notes.append(f"Every document ends with {eos}.")
    if manifest.validation_from:
        notes.append(f"The val split is that of {manifest.validation_from.output}")
    if REJECTS in manifest.files:
        notes.append(f"The bad rows are listed in {built.output}/{REJECTS}")
    notes += [
        f"{exam.name}: found {exam.found:,} of its {exam.items:,} items, in {exam.documents:,} "
        "document(s)."
        for exam in manifest.exams
    ]
    if MATCHES in manifest.files:
        notes.append(f"Near-duplicates and contaminated documents: {built.output}/{MATCHES}")
    header = ["source", "documents", "tokens", "target share", "real share", "epochs"]
    return "\n".join(
        [
            terminal.table(header, rows),
            "",
            *([_by_stage(manifest), ""] if manifest.stages else []),
            *notes,
            *(f"warning: {warning}" for warning in built.warnings),
            *(
                f"{name}: {split.tokens:,} tokens in {len(split.blocks):,} block(s)"
                for name, split in manifest.splits.items()
            ),
            f"Shards: {built.shards_tokenized:,} tokenized, {built.shards_reused:,} reused. "
            f"Blocks: {built.blocks_written:,} written, {built.blocks_reused:,} reused.",
            f"Output: {built.output}",
        ]
    )


def _by_stage(manifest: Manifest) -> str:
    rows = []
    for stage in manifest.stages:
        rows.append([stage.name, f"{stage.blocks:,}", f"{stage.tokens:,}", "", ""])
        for name, source in stage.sources.items():
            shares = f"{source.target_share:.2%}", f"{source.used.tokens / stage.tokens:.2%}"
            rows.append([f"  {name}", "", f"{source.used.tokens:,}", *shares])
    return terminal.table(["stage", "blocks", "tokens", "target share", "real share"], rows)
