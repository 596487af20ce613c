"""What a search is to make the model good at, and the text by which that is judged."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import groupby

from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.recipe import Recipe
from sgt_ray.tokenizer import Encoder
from sgt_ray.training.inference.held_out import HeldOut, Text

_PIECE_CHARACTERS = 500


def read_targets(
    recipe: Recipe, written: Sequence[str]
) -> tuple[dict[str, float], dict[str, HeldOut]]:
    """From NAME or NAME=NUMBER, each target's importance, and the text of those that are files."""
    importance, files = dict[str, float](), dict[str, HeldOut]()
    for one in written:
        where, amount = _split(one, recipe)
        name = where if where in recipe.sources else without_secrets(where)
        if name in importance:
            raise SgtError(f"--target names {name} twice.")
        if where not in recipe.sources:
            if not ("://" in where or os.path.exists(os.path.expanduser(where))):
                raise SgtError(
                    f"--target {name}: there is no such file, nor such a source. The sources are "
                    f"{', '.join(recipe.sources)}."
                )
            files[name] = HeldOut.of_file(where)
        importance[name] = amount
    used = [name for name in recipe.sources if name not in recipe.idle_sources]
    importance = {n: a for n, a in importance.items() if a} if written else dict.fromkeys(used, 1)
    if not importance:
        raise SgtError("Only the named targets count, so give one of them a weight above 0.")
    total = sum(importance.values())
    return {name: amount / total for name, amount in importance.items()}, files


def _split(written: str, recipe: Recipe) -> tuple[str, float]:
    name, has_amount, amount = written.rpartition("=")
    if not has_amount or written in recipe.sources or os.path.exists(written):
        return written, 1
    try:
        number = float(amount)
    except ValueError:
        number = math.nan
    if "://" in written and math.isnan(number):  # The sign is a part of the URL.
        return written, 1
    if not 0 <= number < math.inf:
        raise SgtError(f"--target {without_secrets(written)}: write it as NAME or NAME=2.")
    return name, number


def thinned(name: str, documents: Sequence[Text], encoder: Encoder, tokens: int) -> list[Text]:
    """About so many tokens of a target, in pieces from all over it, each joined to its document."""
    pieces = [
        (number, one.text[start : start + _PIECE_CHARACTERS])
        for number, one in enumerate(documents)
        for start in range(0, len(one.text), _PIECE_CHARACTERS)
    ]
    if not pieces:
        return []
    some = [text for _, text in pieces[:: max(len(pieces) // 500, 1)]]
    stride = math.ceil(len(encoder.encode(some)[0]) / len(some) * len(pieces) / tokens)
    chosen = pieces[:: max(min(stride, len(pieces) // 4), 1)]
    return [
        Text(name, "".join(text for _, text in own)) for _, own in groupby(chosen, lambda p: p[0])
    ]


def judging_text(
    val: HeldOut, files: Mapping[str, HeldOut], encoder: Encoder, tokens: int
) -> list[Text]:
    """So many tokens of each source and of each file. Every trial is measured on all of them."""
    texts = {name: [one for one in val.documents if one.source == name] for name in val.sources}
    texts |= {name: file.documents for name, file in files.items()}
    return [one for name, own in texts.items() for one in thinned(name, own, encoder, tokens)]
