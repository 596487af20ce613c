"""The quality measures, written plainly from their definitions in the manual."""

import string
from collections import Counter


def share(part, whole):
    return part / whole if whole else 0


def lines_of(text):
    return [line.strip() for line in text.split("\n") if line.strip()]


def repeats(kind, pieces):
    again = [piece for place, piece in enumerate(pieces) if piece in pieces[:place]]
    return {
        f"repeated_{kind}s": share(len(again), len(pieces)),
        f"repeated_{kind}_text": share(len("".join(again)), len("".join(pieces))),
    }


def ngrams(units, n):
    return [tuple(units[start : start + n]) for start in range(len(units) - n + 1)]


def is_bullet(line):
    mark, rest = line[0], line[1:]
    if mark in "-*" and not rest[:1].strip():
        return True
    if mark == "-":
        return len(rest) >= 3 and rest[:3].isalpha()
    return mark == "•" or (mark == "*" and rest[0].isalpha() and "*" not in rest)


def en(text):
    words, lines = text.split(), lines_of(text)
    paragraphs = [""]
    for line in text.split("\n"):
        paragraphs[-1:] = [f"{paragraphs[-1]}\n{line}"] if line.strip() else [paragraphs[-1], ""]
    bare = {word.strip(string.punctuation + "…").lower() for word in words}
    measures = {
        "words": len(words),
        "word_length": share(len("".join(words)), len(words)),
        "hashes": share(text.count("#"), len(words)),
        "ellipses": share(text.count("...") + text.count("…"), len(words)),
        "words_with_letters": share(sum(any(map(str.isalpha, w)) for w in words), len(words)),
        "stop_words": len(bare & {"the", "be", "to", "of", "and", "that", "have", "with"}),
        "bullet_lines": share(sum(map(is_bullet, lines)), len(lines)),
        "ellipsis_lines": share(sum(line.endswith(("...", "…")) for line in lines), len(lines)),
        **repeats("paragraph", [one.strip() for one in paragraphs if one]),
        **repeats("line", lines),
    }
    for n in range(2, 5):
        counts = Counter(ngrams(words, n))
        count, length = max([(1, 0)] + [(c, len(" ".join(g))) for g, c in counts.items() if c > 1])
        measures[f"top_{n}gram"] = share(count * length, len(text))
    for n in range(5, 11):
        grams = ngrams(words, n)
        again = {i + k for i, gram in enumerate(grams) if gram in grams[:i] for k in range(n)}
        measures[f"repeated_{n}grams"] = share(sum(len(words[i]) for i in again), len(text))
    return measures


def sentences_of(line):
    sentences, state = [], "between"
    for letter in line:
        is_stop, is_bracket = letter in "。．！？!?", letter in "」』）)"
        if state == "within":
            sentences[-1] += letter
            state = "stopped" if is_stop else state
        elif (state == "stopped" and is_stop) or (state != "between" and is_bracket):
            sentences[-1] += letter
            state = "closed" if is_bracket else state
        elif is_stop or letter.isspace():
            state = "between"
        else:
            sentences.append(letter)
            state = "within"
    return [sentence.rstrip() for sentence in sentences]


def ja(text):
    hiragana = sum("ぁ" <= letter <= "ゖ" for letter in text)
    katakana = sum("ァ" <= letter <= "ヺ" or "ｦ" <= letter <= "ﾝ" for letter in text)
    others = sum("一" <= letter <= "鿿" or letter in "𠮷々、，。．！？" for letter in text)
    japanese = hiragana + katakana + others
    sentences = [one for line in text.split("\n") for one in sentences_of(line)]
    measures = {
        "japanese_letters": japanese,
        "japanese_share": share(japanese, len(text)),
        "hiragana_share": share(hiragana, japanese),
        "katakana_share": share(katakana, japanese),
        "sentence_length": share(len("".join(sentences)), len(sentences)),
        "longest_sentence": max([0, *map(len, sentences)]),
        "ellipsis_sentences": share(sum(one[-1] == "…" for one in sentences), len(sentences)),
        **repeats("sentence", sentences),
        **repeats("line", lines_of(text)),
    }
    for n in range(2, 11):
        counts = Counter(ngrams(text, n))
        again = [count for count in counts.values() if count > 1]
        if n < 5:
            measures[f"top_{n}gram"] = share(max([0, *again]), counts.total())
        else:
            measures[f"repeated_{n}grams"] = share(len(again), len(counts))
    return measures


def code(text):
    lines = lines_of(text)
    return {
        "line_length": share(len("".join(lines)), len(lines)),
        "longest_line": max([0, *map(len, lines)]),
        "generated": any("auto-generated" in line.lower() for line in lines[:5]),
        **repeats("line", lines),
        "alphanumeric_share": share(sum(c.isalnum() or not c.isascii() for c in text), len(text)),
        "syntax_share": share(sum(c in '()[]{}<>=;:#$@*_\\"`' for c in text), len(text)),
    }
