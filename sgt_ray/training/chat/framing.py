"""Which tokens frame a turn. In a row they stay text, so that no row can forge one."""

import json
import re

from sgt_ray.tokenizer import Tokenizer
from sgt_ray.tokenizer.marks import ENDS_OF_TEXT, ENDS_OF_TURN
from sgt_ray.tokenizer.spec import unknown_id

_OF_OTHER_FORMATS = re.compile(
    r"(?i)\W*(system|developer|user|assistant|observation|unk|pad|/?inst"
    r"|im_start|start_of_turn|(start|end)_header_id)\W*"
)
_CONTROL = re.compile(r"<[|\uff5c][^<>]+>")
_WITHIN_A_TURN = re.compile(r"(?i)think|thought|reason|tool_call")


def added_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Those that can be marks. Some tokenizers also add words, or runs of white space."""
    added = json.loads(tokenizer.definition).get("added_tokens", [])
    return {
        token["content"]: token["id"]
        for token in added
        if token["special"] or re.fullmatch(r"[<\[].+[>\]]", token["content"])
    }


def framing_tokens(tokenizer: Tokenizer, written: str) -> dict[str, int]:
    """`written` has what a template writes around usual turns. Its text has the rarer tokens."""
    written += "".join(_CONTROL.findall("".join(tokenizer.config.values())))
    ids = {tokenizer.eos_id, tokenizer.bos_id, tokenizer.pad_id}
    ids.add(unknown_id(json.loads(tokenizer.definition)) or tokenizer.eos_id)
    usual = {*ENDS_OF_TEXT, *ENDS_OF_TURN, *tokenizer.config.values()}
    return {
        token: id
        for token, id in added_tokens(tokenizer).items()
        if id in ids
        or id in tokenizer.stop_ids
        or token in usual
        or _OF_OTHER_FORMATS.fullmatch(token)
        or (token in written and not _WITHIN_A_TURN.search(token))
    }


def any_of(tokens: dict[str, int]) -> re.Pattern[str]:
    """A pattern whose one group is the token."""
    return re.compile(
        f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})"
    )
