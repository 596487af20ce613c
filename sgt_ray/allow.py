"""Refusing what would end in a wrong result, and the one way to insist on it."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from sgt_ray.errors import SgtError

ForBuilds = Literal[
    "lossy_tokenizer",
    "missed_shares",
    "public_output",
    "repeated_files",
    "undecodable_rows",
    "uneven_validation",
    "unmatched_where",
    "unread_files",
]
"""What a recipe's `allow` may list. docs/safety.md explains each."""

ForRuns = Literal[
    "custom_code",
    "endless_turns",
    "incomplete_schedule",
    "learning_rate_jump",
    "lists_as_text",
    "longer_context",
    "lossy_tokenizer",
    "lost_rows",
    "other_bos_or_eos",
    "repeated_stages",
    "seen_validation",
    "unbalanced_experts",
    "unknown_model_keys",
    "unknown_tokenizer",
    "unused_content",
    "unused_weights",
]
"""What a training config's `allow` may list."""


class Refusal(NamedTuple):
    """A refusal is a danger that only the user can judge."""

    name: ForBuilds | ForRuns | None
    """What `allow` must list for the work to go on. None where mending is as easy as insisting."""
    danger: str
    """What was found, and what it would cause."""
    mend: str
    """What the user can do about it."""

    def __str__(self) -> str:
        insisting = f" To insist, add `allow: [{self.name}]`." if self.name else ""
        return f"{self.danger} {self.mend}{insisting}"


def sort_out(refusals: Iterable[Refusal], allowed: Collection[str]) -> tuple[list[str], list[str]]:
    """Give the refusals that stand, and a warning for each that the user has insisted on."""
    standing, warnings = [], []
    for refusal in refusals:
        if refusal.name in allowed:
            warnings.append(f"{refusal.danger} `allow` has {refusal.name}.")
        else:
            standing.append(str(refusal))
    return standing, warnings


def refuse(refusals: Iterable[Refusal], allowed: Collection[str]) -> list[str]:
    """Raise all the refusals that stand at once. If none does, give the warnings."""
    standing, warnings = sort_out(refusals, allowed)
    if standing:
        raise SgtError("\n".join(standing))
    return warnings
