"""Mistakes in the choice of a tokenizer, which would otherwise show only after training."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from sgt_ray.errors import SgtError
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.vocabulary.texts import Texts
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.tokenizer.load import declared_tokens
from sgt_ray.tokenizer.measure import loss, utf8_size
from sgt_ray.tokenizer.spec import keeps_every_byte, leading_token, missing_bytes

_SAMPLE_BYTES = 100_000
_ENDS_OF_TURN = (
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|eot|>", "<|return|>"),
    *("<|end_of_turn|>", "<|END_OF_TURN_TOKEN|>", "<|EOT|>", "<turn|>"),
)
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<EOS_TOKEN>")
# GPT-2 gets 2.0 on Japanese and on Go, and over 4 on English prose.
_FEW_BYTES_PER_TOKEN = 2.2


def tokenizer_warnings(inputs: Inputs, note: Callable[[str], None]) -> Iterator[str]:
    tokenizer, recipe = inputs.tokenizer, inputs.recipe
    spec = json.loads(tokenizer.definition)
    bos = leading_token(spec) or declared_tokens(tokenizer.name).get("bos_token")
    if bos and not recipe.bos_token and tokenizer.id_of(bos) != tokenizer.eos_id:
        yield (
            f"{tokenizer.name} normally puts a BOS before a text, and the recipe has none. A model "
            "would later be prompted with a token that it never saw. Add "
            f"`bos_token: {json.dumps(bos, ensure_ascii=False)}`."
        )
    if not recipe.eos_token:
        yield from _end_of_turn(tokenizer)
    if keeps_every_byte(spec):
        return
    if missing := missing_bytes(spec):  # Too rare for a sample to show.
        note(
            f"{tokenizer.name} has no token for {len(missing)} byte(s), such as "
            f"{bytes(missing[:8]).hex(' ')}. A text that holds one loses it."
        )
    encoder = Encoder(tokenizer)
    for name, texts in _samples(inputs, note):
        if lost := loss(encoder, texts):
            yield (
                f"{tokenizer.name} loses text in {name}: {lost.share:.0%} of the sampled documents "
                f"lose {', '.join(lost.kinds)}. For example, {lost.example!r} comes back as "
                f"{lost.returned!r}. A tokenizer from `sgt tokenizer train` loses nothing."
            )


def fit_hints(inputs: Inputs, encoder: Encoder, note: Callable[[str], None]) -> list[str]:
    costly = []
    for name, texts in _samples(inputs, note):
        tokens, size = len(encoder.encode(texts)[0]), utf8_size(texts)
        if size < _FEW_BYTES_PER_TOKEN * tokens or sum(map(len, texts)) < tokens:
            costly.append(f"{name} ({size / tokens:.2f} bytes a token)")
    hint = (
        f"{inputs.tokenizer.name} spends many tokens on {', '.join(costly)}. "
        "`sgt tokenizer compare` shows what others would spend, and `sgt tokenizer train` makes "
        "one for this text."
    )
    return [hint] if costly else []


def _end_of_turn(tokenizer: Tokenizer) -> Iterator[str]:
    special = tokenizer.special_ids
    eos = next((token for token in _ENDS_OF_TURN if special.get(token) == tokenizer.eos_id), None)
    better = next((token for token in _ENDS_OF_TEXT if token in special), None)
    if eos and better:
        yield (
            f"{tokenizer.name} declares {eos} as its EOS, which ends a chat's turn and not a "
            f'document. For pretraining, add `eos_token: "{better}"`.'
        )


def _samples(inputs: Inputs, note: Callable[[str], None]) -> Iterator[tuple[str, list[str]]]:
    # A user's function may hang or crash, so it runs only on workers.
    cleaners = {name: cleaner.built_in() for name, cleaner in inputs.cleaners.items()}
    texts = Texts(inputs.shards, cleaners, replace(inputs.reading, skip_bad_rows=True), note)
    for name, shards in inputs.shards.items():
        drawn = []
        if shards[0].format != "tokens":
            with suppress(SgtError):  # The build reports a faulty shard, if it needs that one.
                drawn = texts.draw(name, _SAMPLE_BYTES, "glance")
        if drawn:
            yield name, drawn
