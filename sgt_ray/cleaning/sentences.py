"""`min_sentence_share`: telling prose from menus and lists."""

_SENTENCE_ENDS = tuple(".!?。．｡！？…؟।")
_AFTER_THE_END = " \t\r\xa0\u3000\"')]”’»」』）】》"


def sentence_share(text: str) -> float:
    """The share of a text's characters that are in lines that end as sentences do."""
    lines = text.split("\n")
    ending = [line for line in lines if line.rstrip(_AFTER_THE_END).endswith(_SENTENCE_ENDS)]
    return sum(map(len, ending)) / max(len(text) - len(lines) + 1, 1)
