"""Web pages and their archives, written without the libraries that read them."""

import gzip
import random

WORDS = [
    "river",
    "stone",
    "garden",
    "window",
    "morning",
    "letter",
    "bridge",
    "market",
    "winter",
    "teacher",
    "harbour",
]
JAPANESE = [
    "川の近く",
    "古い庭",
    "朝の市場",
    "冬の港",
    "小さな橋",
    "町の学校",
    "駅前の店",
    "山の道",
]
DEEDS = ["を歩いた", "で友人と話した", "の写真を撮った", "について調べた", "で手紙を書いた"]


def prose(seed, sentences=8):
    rng = random.Random(seed)
    return " ".join(
        "The {} and the {} have to be near that {} with a {} of {} {}.".format(
            *rng.sample(WORDS, 6)
        )
        for _ in range(sentences)
    )


def japanese(seed, sentences=8):
    rng = random.Random(seed)
    return "".join(
        f"{rng.randrange(99)}日目には{rng.choice(JAPANESE)}{rng.choice(DEEDS)}あと、"
        f"{rng.choice(JAPANESE)}{rng.choice(DEEDS)}。"
        for _ in range(sentences)
    )


def page(*paragraphs, head=""):
    body = "".join(one if one.startswith("<") else f"<p>{one}</p>" for one in paragraphs)
    return (
        f"<!doctype html><html><head>{head}<title>Title</title><script>var x = 1;</script></head>"
        '<body><nav><ul><li><a href="/">Home</a><li><a href="/a">About us</a></ul></nav>'
        f'<main><article>{body}</article></main><footer><a href="/p">Privacy</a></footer>'
    )


def record(block, kind="response", url="https://example.org/", **headers):
    media = "application/http; msgtype=response" if kind == "response" else "text/plain"
    fields = {"WARC-Type": kind, "WARC-Target-URI": url, "WARC-Date": "2024-05-18T01:58:10Z"}
    fields |= {"Content-Type": media, "Content-Length": len(block)} | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"WARC/1.0\r\n{lines}\r\n".encode() + block + b"\r\n\r\n"


def response(body, url="https://example.org/", status=200, **headers):
    fields = {"Server": "x", "Content_Type": "text/html; charset=utf-8"} | headers
    lines = "".join(f"{n.replace('_', '-')}: {value}\r\n" for n, value in fields.items() if value)
    content = body.encode() if isinstance(body, str) else body
    return record(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + content, url=url)


def archive(records):
    """As crawlers write it: each record is a member of its own."""
    return b"".join(gzip.compress(one, 1, mtime=0) for one in records)


def in_three_encodings(count):
    """Japanese pages as records, and their texts. Python's own codec for EUC-JP lacks ① and 髙."""
    records, texts = [], []
    for number in range(count):
        texts.append(f"①髙橋さんの記録です。{japanese(number, 20)}")
        if number % 3 == 0:
            body, charset = page(texts[-1]).encode(), "; charset=UTF-8"
        elif number % 3 == 1:
            body, charset = page(texts[-1]).encode("cp932"), '; charset="Shift_JIS"'
        else:
            html = page(texts[-1].replace("①髙", "@@"), head='<meta charset="euc-jp">')
            body, charset = html.encode("euc_jp").replace(b"@@", b"\xad\xa1\xfc\xe2"), ""
        url = f"https://site{number}.example.jp/"
        records.append(response(body, url, Content_Type=f"text/html{charset}"))
    return records, texts
