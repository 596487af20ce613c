"""No password or signature in a URL is stored or shown."""

import json
from pathlib import Path

import pytest

from sgt_ray import SgtError, errors
from sgt_ray.errors import redact
from sgt_ray.storage import File
from sgt_ray.training.config import TrainConfig
from tests.s3 import Server

CLEAN = {
    "https://host/a.jsonl?sig=SECRET": "https://host/a.jsonl",
    "https://host/a.jsonl?name='a'&sig=SECRET'SECRET": "https://host/a.jsonl",
    'https://host/a.jsonl?name="a"&sig=SECRET.': "https://host/a.jsonl",
    "https://host/it's.jsonl?sig=SECRET": "https://host/it's.jsonl",
    "https://host/a b.jsonl?name=a b c&sig=SECRET": "https://host/a b.jsonl",
    "https://host/a.jsonl#key=SECRET": "https://host/a.jsonl",
    "https://host/a.jsonl?next=https://other/SECRET": "https://host/a.jsonl",
    "https://host?by=a@b&sig=SECRET": "https://host",
    "https://host:8080/a@b/c?sig=SECRET": "https://host:8080/a@b/c",
    "HTTPS://me:SECRET@Host/a?sig=SECRET": "HTTPS://Host/a",
    "https://SECRET@host/a": "https://host/a",
    "https://me@mail:SECRET@SECRET@host/a": "https://host/a",
    "https://me:SECRET 'SECRET@host/a": "https://host/a",
    "https://me:[SECRET/SECRET?SECRET#@host/a": "https://host/a",
    "http://me:SECRET@[::1]:80/a@b": "http://[::1]:80/a@b",
    "http://[::1/a?sig=SECRET": "http://[::1/a",
    "ftp://me:SECRET@host/a": "ftp://host/a",
}


@pytest.mark.parametrize(("url", "clean"), CLEAN.items())
def test_a_url_loses_its_secrets_and_nothing_else(url, clean):
    assert redact(url) == File(url, 1, "").name == clean
    assert errors.without_secrets(url) == errors.without_secrets(clean) == clean
    assert File(url, 1, "").fingerprint == File(clean, 1, "").fingerprint


@pytest.mark.parametrize("url", CLEAN)
@pytest.mark.parametrize(
    "message", ["Cannot read {} today.", "{}: it failed today.", "Not {!r}, nor\n({}) today."]
)
def test_a_message_loses_them_and_keeps_its_words(url, message):
    shown = redact(message.format(url, url))
    assert "SECRET" not in shown and shown.endswith(" today.")


@pytest.mark.parametrize(
    "text",
    [
        *("/data/a?b#c@d.jsonl", "s3://bucket/a@b/part-?.jsonl", "hf://datasets/a/b@main/c?#d"),
        "https://host: no answer. Is it up? Ask me@example.org.",
    ],
)
def test_what_holds_no_secret_stays(text):
    assert redact(text) == text
    assert " " in text or errors.without_secrets(text) == text


def test_a_config_shows_none_of_its_urls_secrets():
    url = "https://me:SECRET@host/a.jinja?name='a'&sig=SECRET/SECRET"
    keys = dict.fromkeys(["data", "validation_data", "init_from", "branch_from"], url)
    config = TrainConfig(objective="sft", output="out", sft={"chat_template": url}, **keys)
    assert "SECRET" not in json.dumps([config.public(), config.fixed()])
    assert TrainConfig.model_validate(config.public()).fixed() == config.fixed()
    with pytest.raises(ValueError, match=r"\.jinja file, not 'https://host/a'"):
        TrainConfig(sft={"chat_template": f"https://me:{'SECRET' * 20}@host/a"})


class Site(Server):
    """This server gives the same files under any signature."""

    def __init__(self, files):
        super().__init__()
        self.files = files

    def answer(self, method, path, headers, body):
        return 200, {}, self.files[path.partition("?")[0]]


@pytest.mark.transformers
def test_a_run_keeps_no_secret_and_resumes_under_new_signatures(project, inline):
    from sgt_ray.training.export.folder import export
    from tests.training.helpers import SGT_MODEL, run

    project.add("a", 50)
    project.build()
    small = {"seq_len": 64, "global_batch": 2, "device": "cpu", "checkpoint_every": 1}
    base, tuned = (str(project.folder / name) for name in ("base", "tuned"))
    run(TrainConfig(data=project.output, output=base, model=SGT_MODEL, steps=1, **small))
    files = {
        "/rows.jsonl": b'{"prompt": "q", "answer": "a"}\n' * 4,
        "/t.jinja": b"{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}",
    }

    def tune(secret, steps):
        host = site.url.replace("//", f"//me:{secret}@")
        rows, template = (f"{host}{name}?name='a'&sig={secret}/{secret}" for name in files)
        keys = {"data": rows, "validation_data": rows, "sft": {"chat_template": template}}
        keys |= {"objective": "sft", "init_from": base, "output": tuned, "steps": steps}
        return run(TrainConfig(**keys, **small, allow=["seen_validation"]))[1]

    with Site(files) as site:
        said = tune("SECRET1", 1) + tune("SECRET2", 2)
        assert "Changed since step 1: steps 1 -> 2." in said and "SECRET" not in said
        files["/rows.jsonl"] *= 2
        with pytest.raises(SgtError, match=r"other ids than http://[\d.:]+/rows.jsonl now"):
            tune("SECRET3", 3)
    export(tuned, f"{tuned}/exported", False, print)
    stored = [path for path in Path(tuned).rglob("*") if path.is_file()]
    assert [path for path in stored if b"SECRET" in path.read_bytes()] == []
