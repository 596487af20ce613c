"""What became of a fine-tuning file's rows, and whether too many were lost."""

from collections.abc import Iterator
from dataclasses import dataclass

from sgt_ray.allow import Refusal

_MOST_CUT, _MOST_WITHOUT_ANSWER = 0.05, 0.5


@dataclass
class Counts:
    """These say what became of a file's rows."""

    rows: int = 0
    cut: int = 0
    dropped: int = 0
    """Rows without a target."""
    out_of_reach: int = 0
    """Those among them whose first answer starts past the end, or whose prompt is over its cap."""
    unwanted: int = 0
    """Those among them that say themselves that they are not to be learnt."""

    def __str__(self) -> str:
        reasons = {
            "because it starts too late to fit": self.out_of_reach,
            "as marked": self.unwanted,
        }
        among = ", ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
        return (
            f"{self.rows:,} rows: {self.cut:,} cut to fit, "
            f"{self.dropped:,} dropped for having no answer{f' ({among})' if among else ''}"
        )


def lost_rows(counts: Counts, name: str, mend: str) -> Iterator[Refusal]:
    """`mend` says how all rows would fit."""
    wanted = counts.rows - counts.unwanted
    if (lost := counts.cut + counts.out_of_reach) > _MOST_CUT * wanted:
        danger = (
            f"{name}: {lost:,} of {wanted:,} rows would be cut or dropped for their length, and "
            "teach no end of an answer."
        )
        yield Refusal("lost_rows", danger, mend)
    empty = counts.dropped - counts.out_of_reach - counts.unwanted
    if counts.dropped < counts.rows and empty > _MOST_WITHOUT_ANSWER * wanted:
        danger = f"{name}: {empty:,} of {wanted:,} rows have no answer."
        yield Refusal("lost_rows", danger, "Check `answer_field`, or remove them.")
