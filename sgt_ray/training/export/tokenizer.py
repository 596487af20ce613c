"""The tokenizer of an export, which prompts the model as `sgt generate` does."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer.spec import putting_first
from sgt_ray.training.chat.prompting import ChatPrompting, Prompting
from sgt_ray.training.library import pinned, transformers
from sgt_ray.training.tokenizing import to_transformers, with_own_config

_SAMPLE = "It's 2,048 tokens.\n\n    def f(x): return 日本語のテキスト"


def exported_tokenizer(prompting: Prompting) -> Any:
    encoder, tokenizer = prompting.encoder, prompting.encoder.tokenizer
    if isinstance(prompting, ChatPrompting):
        return to_transformers(tokenizer)
    config = dict(tokenizer.config)
    with suppress(SgtError):  # A model that was never tuned on its template can do without it.
        config = dict(with_own_config(tokenizer).config)
    spell = tokenizer.spelling
    config |= {"eos_token": spell(tokenizer.eos_id)}
    config.setdefault("pad_token", spell(tokenizer.pad_id))
    config.setdefault("bos_token", spell(tokenizer.bos_id))
    if prompting.is_tuned:
        sides = prompting.before, prompting.after, prompting.stop_ids
        config["chat_template"] = _as_chat_template(*map(encoder.decode, sides))
    elif prompting.before:
        [first] = prompting.before
        config["bos_token"] = spell(first)
        return to_transformers(
            replace(tokenizer, config=config), putting_first(spell(first), first)
        )
    return to_transformers(replace(tokenizer, config=config))


def _as_chat_template(before: str, after: str, end: str) -> str:
    """What `SFTDataset` makes of messages without one."""
    before, after, end = (json.dumps(text, ensure_ascii=False) for text in (before, after, end))
    return (
        "{% for message in messages %}"
        "{% if message['role'] == 'assistant' %}"
        f"{{{{ {after} + message['content'] + {end} }}}}"
        "{% elif loop.first or loop.previtem['role'] == 'assistant' %}"
        f"{{{{ {before} + message['content'] }}}}"
        "{% else %}{{ '\\n\\n' + message['content'] }}{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {after} }}}}{{% endif %}}"
    )


def warnings_about(folder: Path, written: Any, model_type: str) -> list[str]:
    loaded = transformers().AutoTokenizer.from_pretrained(**pinned(str(folder)))
    if loaded(_SAMPLE).input_ids == written(_SAMPLE).input_ids:
        return []
    return [
        f"Warning: for a {model_type}, AutoTokenizer takes its own {type(loaded).__name__}, which "
        "gives other ids than the model was trained on. Load it with PreTrainedTokenizerFast."
    ]
