import gzip
import hashlib
import io
import json

import numpy as np
import pytest

from sgt_ray import verify
from tests.helpers import index, size_of, texts_of

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("block_tokens", [97, 5000, 10**6])
def test_files_follow_the_format_and_lead_back_to_their_rows(project, block_tokens, monkeypatch):
    monkeypatch.setattr("sgt_ray.documents._BATCH_CHARACTERS", 200)
    monkeypatch.setattr("sgt_ray.pipeline.tokenize.segments._SEGMENT_TOKENS", 500)
    monkeypatch.setattr("sgt_ray.pipeline.shuffle.route._MIN_SPILL_BYTES", 2500)
    texts = project.add("a", 60) + project.add("b", [*texts_of("b", 30), "long " * 100])
    project.build(block_tokens=block_tokens)
    assert sorted(project.texts()) == sorted(texts)

    manifest = json.loads((project.output / "manifest.json").read_text())
    whole, rest = divmod(size_of(texts), block_tokens)
    blocks = manifest["splits"]["train"]["blocks"]
    assert [block["tokens"] for block in blocks] == [block_tokens] * whole + [rest]
    for block in blocks:
        content, saved = (project.output / block["name"]).read_bytes(), io.BytesIO()
        np.save(saved, np.load(io.BytesIO(content)).astype(np.uint16))
        assert saved.getvalue() == content
        assert hashlib.sha256(content).hexdigest() == block["sha256"]

    position = 0
    for text, row in zip(project.texts(), index(project.output), strict=True):
        with gzip.open(row["shard"]) as lines:
            assert json.loads(lines.readlines()[row["row"] - 1])["text"] == text
        assert (row["block"], row["offset"]) == divmod(position, block_tokens)
        assert (row["length"], row["epoch"]) == (size_of([text]), 0)
        assert f"/{row['source']}/" in row["shard"]
        position += row["length"]
    assert verify(project.output, sample=20).faults == []
