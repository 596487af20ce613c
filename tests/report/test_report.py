import base64
import gzip
import json
import random
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from sgt_ray import Blocks, SgtError
from sgt_ray.report.page import write_report
from sgt_ray.report.show import at_token
from sgt_ray.report.survey import survey
from sgt_ray.training import BlockLoader
from tests.helpers import EOS, succeed, texts_of

MARKUP = "<script>alert(1)</script> $\\frac$"


@pytest.fixture
def output(project, inline):
    project.add("a", [*texts_of("a", 300), "long " * 500], language="ja", license=MARKUP)
    project.add(
        "b",
        [f"{MARKUP} [red]\x1b[2J{i}" for i in range(30)] + ["<i>"],
        filters={"min_characters": 4},
    )
    project.settings["sources"][MARKUP] = project.settings["sources"].pop("b")
    project.build(block_tokens=700)
    return project.output


def printed(capsys, *arguments):
    capsys.readouterr()
    succeed(*arguments)
    return capsys.readouterr().out


def test_any_position_leads_to_the_row_with_its_text(output):
    blocks = Blocks(output)
    for position in [0, len(blocks) - 1, *random.Random(0).sample(range(len(blocks)), 100)]:
        [passage] = at_token(blocks, position)
        with gzip.open(passage.document.shard) as lines:
            assert json.loads(lines.readlines()[passage.document.row - 1])["text"] == passage.text
        assert passage.start <= position < passage.stop
    with pytest.raises(SgtError, match="has the tokens 0 to"):
        at_token(blocks, len(blocks))


def test_a_step_shows_what_the_loader_serves_and_nothing_acts_on_the_terminal(output, capsys):
    config = output.with_name("train.yaml")
    config.write_text("data: out\noutput: run\nmodel: {layers: 1, width: 2, heads: 1}\nseed: 3\n")
    command = ["show", "--step", 9, "--config", config]
    command += ["--set", "seq_len=80", "--set", "global_batch=64"]
    shown = json.loads(printed(capsys, *command, "--json"))
    tokens = np.concatenate([Blocks(output)[one["start"] : one["stop"]] for one in shown])
    inputs, _ = BlockLoader(output, 80, 64, seed=3).batch(8)
    assert sorted(tokens.reshape(64, 81)[:, :-1].tolist()) == sorted(inputs.tolist())
    assert len(shown) == 64 + (inputs == EOS).sum()
    text = printed(capsys, *command)
    assert "[red]\\x1b[2J" in text and "\x1b" not in text


def test_the_survey_counts_every_token_and_sees_the_shuffle(output):
    blocks = Blocks(output)
    for name, source in survey(blocks).items():
        used = blocks.manifest.sources[name].used
        assert source.along.sum() == pytest.approx(used.tokens)
        assert source.lengths.sum() == len(source.points) == used.documents
        assert abs(source.correlation) < 4 / used.documents**0.5
        assert len(set(source.points[:, 0])) == used.documents


def test_the_page_stands_alone_and_keeps_text_as_text(output):
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    with open(write_report(output), encoding="utf-8") as page:
        parser.feed(page.read())
    assert not {"script", "i", "link", "a"} & {tag for tag, _ in tags}
    assert "<i>" in words and any(word.startswith(f"{MARKUP} [red]\\x1b") for word in words)
    images = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(images) == 4
    for image in images:
        svg = ElementTree.fromstring(base64.b64decode(image.partition(";base64,")[2]))
        assert MARKUP[:30] in list(svg.itertext())
