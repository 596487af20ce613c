"""All that a build refuses unless the recipe insists. `sgt plan` asks the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from sgt_ray.allow import Refusal
from sgt_ray.pipeline.column_kinds import unmatched_conditions
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.output.sink import Sink
from sgt_ray.pipeline.plan.shares import Mixture
from sgt_ray.pipeline.vocabulary.checks import check_tokenizer
from sgt_ray.recipe import Recipe
from sgt_ray.sources.choosing import some_names
from sgt_ray.sources.overlap import read_twice

_SHARE_TOLERANCE = 0.1
_VALIDATION_FACTOR = 2
_NOTABLE_SHARE = 0.05


def review(inputs: Inputs, note: Callable[[str], None]) -> tuple[list[Refusal], list[str]]:
    """Give the refusals and the warnings that need no tokenizing."""
    recipe = inputs.recipe
    used = [name for name in recipe.sources if name not in recipe.idle_sources]
    refusals = [*forgotten_weights(recipe), *review_sources(inputs, used)]
    of_tokenizer, warnings = check_tokenizer(inputs, used, note)
    return refusals + of_tokenizer, warnings


def review_sources(inputs: Inputs, names: Sequence[str]) -> Iterator[Refusal]:
    """Whether the right rows would be read, and each once."""
    recipe = inputs.recipe
    for name in names:
        yield from _unread(name, inputs)
    for name in names:
        if (filters := recipe.sources[name].filters) and filters.where:
            yield from unmatched_conditions(
                name, filters.where, inputs.shards[name], inputs.reading
            )
    if not recipe.drops_copies:
        yield from read_twice({name: inputs.shards[name] for name in names}, inputs.reading)


def only_for_curate(recipe: Recipe) -> Iterator[Refusal]:
    """Refuse the keys that only `sgt curate` takes."""
    for name, source in recipe.sources.items():
        for key in source.filters.only_for_curate if source.filters else ():
            yield Refusal(
                None,
                f"sources.{name}.filters.{key} judges each document by all the others, and a "
                "build reads only the shards that it needs.",
                "Run `sgt curate RECIPE --to DIR`, and build DIR/recipe.yaml.",
            )


def review_output(inputs: Inputs, sink: Sink) -> list[Refusal]:
    """Refuse an output that the wrong people could read. This may ask the Hub."""
    recipe = inputs.recipe
    borrowed = inputs.borrowed.build.manifest.unshareable_in_validation if inputs.borrowed else []
    unshareable = [name for name in recipe.unshareable if name not in recipe.idle_sources]
    return list(sink.refusals(unshareable, borrowed))


def forgotten_weights(recipe: Recipe) -> Iterator[Refusal]:
    by_own_weights = next((stage for stage in recipe.stages if not stage.weights), None)
    for name, source in recipe.sources.items():
        if source.weight != 0 and name in recipe.idle_sources:
            danger = f"No stage gives {name!r} a weight, so none of it would be used."
        elif (
            source.weight is None
            and by_own_weights
            and name not in recipe.sources_in(by_own_weights)
        ):
            danger = f"{name!r} has no weight, so {by_own_weights.name!r} would have none of it."
        else:
            continue
        yield Refusal(None, danger, "Give it one, or say `weight: 0` to keep it for other stages.")


def _unread(source: str, inputs: Inputs) -> Iterator[Refusal]:
    left_out = inputs.left_out.get(source, {})
    if files := left_out.get("maybe_split"):
        yield Refusal(
            "unread_files",
            f"{source} has {len(files):,} file(s) that may be a test or validation split, and "
            f"would not be read, such as {some_names(files)}.",
            "If they are for training, name them in `path` too, or rename them.",
        )
    if files := left_out.get("unread"):
        yield Refusal(
            "unread_files",
            f"{source} has {len(files):,} file(s) that may hold data and would not be read, "
            f"such as {some_names(files)}.",
            "Unpack them, or give them a source with its own `format` or `text_field`. To leave "
            "them out, narrow `path`, as in `data/*.jsonl`, or set `format`.",
        )


def review_stage(
    stage: Mixture, shares: Sequence[Fraction], train: Mapping[str, float], val: Mapping[str, float]
) -> Iterator[Refusal]:
    """Judge the tokens that each source has in a stage, and in the val split if that comes from it.

    `shares` are those that they were to have.
    """
    # Where sizes decide the shares, nobody asked for that of a tiny source.
    least = 0 if stage.shares else _NOTABLE_SHARE
    each = zip(stage.max_epochs, map(float, shares), strict=True)
    targets = {name: share for name, share in each if share > least}
    yield from _missed_shares(stage.name, targets, train)
    if stage.validation_tokens:
        yield from _uneven_validation(stage.validation_tokens, targets, val)


def _missed_shares(
    stage: str, targets: Mapping[str, float], tokens: Mapping[str, float]
) -> Iterator[Refusal]:
    for name, target in targets.items():
        share = tokens[name] / max(sum(tokens.values()), 1)
        if abs(share - target) > _SHARE_TOLERANCE * target:
            yield Refusal(
                "missed_shares",
                f"{name} would be {share:.1%} of {f'the stage {stage!r}' if stage else 'train'}, "
                f"and not {target:.1%}: documents are taken whole, and some are too long for that.",
                "Split the long ones, drop them with `max_characters`, or build more tokens.",
            )


def _uneven_validation(
    wanted: int, targets: Mapping[str, float], tokens: Mapping[str, float]
) -> Iterator[Refusal]:
    size = sum(tokens.values())
    faults = (
        [f"it would have {size:,.0f} tokens, and not {wanted:,}"] if _is_off(size, wanted) else []
    )
    faults += [
        f"{name} would be {share:.1%} of it, and not {target:.1%}"
        for name, target in targets.items()
        if _is_off(share := tokens[name] / max(size, 1), target)
    ]
    if faults:
        yield Refusal(
            "uneven_validation",
            f"The val split would not measure what was asked for: {'; '.join(faults)}.",
            "It takes whole documents, so raise `validation_tokens`, or split the long ones.",
        )


def _is_off(amount: float, wanted: float) -> bool:
    return not wanted / _VALIDATION_FACTOR <= amount <= wanted * _VALIDATION_FACTOR
