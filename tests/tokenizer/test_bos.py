"""`bos_token`, from the blocks to the commands that read them."""

import io
import json

import numpy as np
import pytest

from sgt_ray import Blocks, SgtError, verify
from sgt_ray.blocks.export import export
from tests.helpers import BOS, EOS, index, stream, succeed, with_bos


@pytest.fixture
def project(project, inline):
    return with_bos(project)


def test_roberta_gets_its_bos_and_a_literal_one_stays_text(project):
    project.add("a", ["Hello world"])
    project.add("b", ["<s>"])
    project.build(tokenizer="FacebookAI/roberta-base")
    tokens = stream(project.output).tolist()
    first, second = tokens[: tokens.index(2) + 1], tokens[tokens.index(2) + 1 :]
    assert [0, 31414, 232, 2] in (first, second) and tokens.count(0) == 2
    assert (Blocks(project.output).bos_id, verify(project.output, sample=2).faults) == (0, [])


def test_quotas_count_it_and_every_document_starts_with_it(project):
    texts = project.add("a", 300, weight=3) + project.add(
        "b", [f"{i:04}" for i in range(2000)], weight=1
    )
    project.build(total_tokens=12_000, validation_tokens=500)
    tokens = stream(project.output)
    *whole, _ = np.split(tokens, np.flatnonzero(tokens == EOS) + 1)
    assert {tuple(one) for one in whole} <= {(BOS, *text.encode(), EOS) for text in texts}
    assert len(tokens) == 12_000
    assert sum(len(one) for one in whole if len(one) == 6) == pytest.approx(3000, abs=100)
    assert [row["length"] for row in index(project.output)][: len(whole)] == list(map(len, whole))
    assert verify(project.output, sample=50).faults == []


def test_verify_misses_it_where_it_is_gone(project):
    project.add("a", ["one"])
    project.build(bos_token=None)
    manifest = project.output / "manifest.json"
    fields = json.loads(manifest.read_text())
    assert "bos_id" not in fields
    manifest.write_text(json.dumps(fields | {"bos_id": BOS}))
    assert "no BOS at a document's start" in str(verify(project.output).faults)


def test_show_leaves_it_out_and_an_export_keeps_it(project, capsys):
    project.add("a", ["one"])
    project.build()
    succeed("show", project.output, "--token", 0, "--json")
    assert '"text": "one"' in capsys.readouterr().out
    export(project.output, "megatron", project.folder / "to")
    assert np.fromfile(project.folder / "to/train.bin", "<u2").tolist() == [BOS, *b"one", EOS]


def test_token_files_get_one_whether_or_not_they_have_it(project):
    np.save(content := io.BytesIO(), np.array([BOS, 7, EOS, 7, EOS, BOS, EOS], np.uint16))
    project.add_file("ids.npy", content.getvalue())
    built = project.build()
    assert stream(project.output).tolist() == [BOS, 7, EOS] * 2
    assert built.manifest.sources["only"].skipped["empty"] == 1


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("<bos>", "has no token '<bos>'. Set `bos_token:` to one of .*<s>"),
        ("<|endoftext|>", "is the EOS"),
        ("!", "row 2: ordinary text encodes to the BOS"),
    ],
)
def test_a_token_that_cannot_serve_is_refused(project, token, message):
    project.add("a", ["one", "two!"], shards=1)
    with pytest.raises(SgtError, match=message):
        project.build(bos_token=token)
