"""A reader gives the build that it opened, or raises SgtError, whatever is built meanwhile."""

import hashlib
import io
import json
import pickle
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

from sgt_ray import Blocks, SgtError, storage, verify
from sgt_ray.blocks import export as exporting
from sgt_ray.blocks.cached import CachedBlocks
from sgt_ray.storage import local, s3
from sgt_ray.storage.node_cache import NodeCache
from sgt_ray.verification.split_check import SplitCheck
from tests.helpers import byte_tokenizer, flip, jsonl, stream, texts_of

REBUILT = "has been built again"
BLOCK = "train/block_00001.npy"


class Site:
    """An output of 1,000-token blocks, and what its first build holds."""

    def __init__(self, project, url):
        self.project, self.url = project, url
        project.add("a", 60)
        project.settings |= {"block_tokens": 1000, "validation_tokens": 400}
        project.build(output="first")
        self.first = project.folder / "first"
        self.tokens = stream(self.first)
        self.build()

    def build(self, **settings):
        return self.project.build(output=self.url, **settings)

    def add_a_shard(self):
        (self.project.folder / "a/new.jsonl").write_bytes(jsonl(texts_of("new", 60)))
        self.build(overwrite=True)

    def hold_out_more(self):
        self.build(overwrite=True, validation_tokens=800)

    def remove(self, *names):
        storage.remove([f"{self.url}/{name}" for name in names])


@pytest.fixture
def site(request, project, inline):
    if request.param == "s3":
        return Site(project, f"s3://{request.getfixturevalue('bucket').name}/out")
    if request.param == "hub":
        request.getfixturevalue("hub")
        return Site(project, "hf://datasets/o/blocks/out")
    return Site(project, str(project.output))


def on(*places):
    return pytest.mark.parametrize("site", places, indirect=True)


def cached(site):
    return CachedBlocks(Blocks(site.url), NodeCache(site.project.folder / "node", 10**6))


@contextmanager
def s3_requests(answer=None):
    """Counts the requests by action. `answer` may change each response."""
    events, seen = s3._connection()[1].meta.events, Counter()

    def note(model, parsed, **_):
        seen[model.name] += 1
        if answer:
            answer(parsed)

    events.register("after-call.s3", note)
    try:
        yield seen
    finally:
        events.unregister("after-call.s3", note)


@pytest.fixture
def hashed(monkeypatch):
    """Gets an entry for each SHA-256 that is started."""
    started, sha256 = [], hashlib.sha256

    class Noting:
        @staticmethod
        def sha256(*content):
            started.append(1)
            return sha256(*content)

    monkeypatch.setattr("sgt_ray.storage.hashlib", Noting)
    monkeypatch.setattr("sgt_ray.blocks.opened.hashlib", Noting)
    return started


@on("disk", "s3")
def test_nothing_of_a_later_build_is_given(site):
    blocks, through_cache = Blocks(site.url), cached(site)
    pickles = [pickle.dumps(blocks), pickle.dumps(through_cache)]
    site.add_a_shard()
    for reader in [blocks, through_cache, *map(pickle.loads, pickles)]:
        assert len(reader) == len(site.tokens)
        with pytest.raises(SgtError, match=f"{BLOCK} .*{REBUILT}"):
            reader[1000:1010]
        with pytest.raises(SgtError, match=f"block_00001.parquet .*{REBUILT}"):
            reader.documents(1, [0])
        with pytest.raises(SgtError, match=REBUILT):
            list(reader.between(0, 10))
    assert not np.array_equal(Blocks(site.url)[1000:1010], site.tokens[1000:1010])


@on("disk", "s3")
def test_a_block_that_was_read_before_never_turns_into_the_new_one(site):
    blocks = Blocks(site.url)
    assert blocks[1000] == site.tokens[1000]
    site.add_a_shard()
    if storage.is_local(site.url):
        assert np.array_equal(blocks[1000:2000], site.tokens[1000:2000])
    else:
        with pytest.raises(SgtError, match=REBUILT):
            blocks[1000:2000]


@on("disk", "s3")
def test_a_later_tokenizer_is_not_given(site):
    blocks = Blocks(site.url)
    (site.project.folder / "bytes.json").write_text(json.dumps(byte_tokenizer(5)))
    site.build(overwrite=True)
    with pytest.raises(SgtError, match=f"tokenizer.json .*{REBUILT}"):
        blocks.tokenizer()


@on("disk", "s3")
def test_another_split_is_of_the_same_build(site):
    blocks = Blocks(site.url)
    assert np.array_equal(blocks.open_split("val")[:], stream(site.first, "val"))
    site.hold_out_more()
    with pytest.raises(SgtError, match=f"val/block_00000.npy .*{REBUILT}"):
        blocks.open_split("val")[:]


@on("hub")
def test_the_hub_goes_on_serving_the_build_that_was_opened(site):
    blocks, through_cache = Blocks(site.url), cached(site)
    saved, documents = pickle.dumps(blocks), list(Blocks(site.url).between(0, 2000))
    site.add_a_shard()
    for reader in [blocks, through_cache, pickle.loads(saved)]:
        assert np.array_equal(reader[:], site.tokens) and reader.output == site.url
        assert list(reader.between(0, 2000)) == documents
    assert np.array_equal(blocks.open_split("val")[:], stream(site.first, "val"))
    assert len(Blocks(site.url)) > len(blocks)


@on("disk", "s3")
def test_in_mid_rebuild_only_the_files_that_are_gone_are_refused(site):
    readers = [Blocks(site.url), cached(site)]
    site.remove("manifest.json", BLOCK, "train/block_00001.parquet", "tokenizer.json")
    for reader in readers:
        assert np.array_equal(reader[:1000], site.tokens[:1000])
        for read in [reader.tokenizer, lambda r=reader: r[1000], lambda r=reader: r.index(1)]:
            with pytest.raises(SgtError, match=REBUILT):
                read()


@on("disk", "s3")
def test_a_rebuild_that_keeps_the_blocks_stops_no_reader_and_costs_no_hashing(site, hashed):
    blocks = Blocks(site.url)
    site.remove(BLOCK)
    site.project.settings["sources"]["a"]["license"] = "MIT"
    assert site.build().blocks_written == 1
    hashed.clear()
    assert np.array_equal(blocks[:], site.tokens) and not hashed


@on("disk", "s3")
def test_blocks_are_hashed_only_without_their_manifest_and_only_once(site, hashed, monkeypatch):
    monkeypatch.setattr("sgt_ray.blocks.reader._OPEN_BLOCKS", 1)
    before, after = pickle.loads(pickle.dumps(Blocks(site.url))), Blocks(site.url)
    hashed.clear()
    assert np.array_equal(before[:], site.tokens) and not hashed
    site.remove("manifest.json")
    for _ in range(2):
        assert np.array_equal(after[:], site.tokens) and len(hashed) == len(after.entries)


@on("s3")
def test_a_slice_of_a_known_block_is_one_request_and_nothing_is_listed(site):
    with s3_requests() as opening:
        blocks = Blocks(site.url)
        assert blocks[0] == site.tokens[0]
    with s3_requests() as reading:
        assert np.array_equal(blocks[5:50], site.tokens[5:50])
    assert opening.keys() == {"HeadObject", "GetObject"} and reading == {"GetObject": 1}


@on("s3")
def test_keys_that_may_not_list_are_refused_what_is_missing(site):
    def without_the_right_to_list(response):
        if response["ResponseMetadata"]["HTTPStatusCode"] == 404:
            response["ResponseMetadata"]["HTTPStatusCode"] = 403
            response["Error"]["Code"] = "AccessDenied"

    blocks = Blocks(site.url)
    site.remove("manifest.json", BLOCK)
    with s3_requests(without_the_right_to_list):
        assert blocks[0] == site.tokens[0]
        with pytest.raises(SgtError, match=f"{BLOCK}.*a missing file"):
            blocks[1000]


@on("s3")
def test_the_same_block_under_another_etag_is_still_read(site, bucket):
    blocks, block = Blocks(site.url), bucket.Object(f"out/{BLOCK}")
    assert blocks[1000] == site.tokens[1000]
    etag, upload = block.e_tag, block.initiate_multipart_upload()
    sent = upload.Part(1).upload(Body=io.BytesIO((site.first / BLOCK).read_bytes()))
    upload.complete(MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": sent["ETag"]}]})
    assert bucket.Object(block.key).e_tag != etag
    assert np.array_equal(blocks[1000:2000], site.tokens[1000:2000])


@on("disk")
def test_a_pickle_that_holds_only_the_output_and_split_loads(site):
    saved = f"csgt_ray.blocks.reader\nBlocks\n(V{site.url}\nVval\ntR.".encode()
    assert np.array_equal(pickle.loads(saved)[:], stream(site.first, "val"))


@on("disk")
def test_damage_is_not_blamed_on_a_rebuild(site):
    flip(site.project.output / "tokenizer.json", 9)
    with pytest.raises(SgtError, match=r"tokenizer.json is missing or damaged \(it fails"):
        Blocks(site.url).tokenizer()


def rebuild_after(monkeypatch, owner, name, rebuild):
    """Rebuild once, when the first call of a function returns."""
    function = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, function)
        result = function(*arguments)
        rebuild()
        return result

    monkeypatch.setattr(owner, name, interrupted)


@on("disk", "s3")
def test_a_rebuild_while_the_manifest_is_read_is_noticed(site, monkeypatch):
    rebuild_after(monkeypatch, storage, "read", site.add_a_shard)
    blocks = Blocks(site.url)
    with pytest.raises(SgtError, match=REBUILT):
        blocks[1000]


@on("disk")
def test_a_block_from_between_two_builds_of_the_opened_files_is_not_given(site, monkeypatch):
    blocks = Blocks(site.url)
    site.build(overwrite=True, seed=1)
    rebuild_after(monkeypatch, local, "map_file", lambda: site.build(overwrite=True))
    assert np.array_equal(blocks[1000:2000], site.tokens[1000:2000])


@on("disk", "s3")
def test_an_export_does_not_mix_the_splits_of_two_builds(site, monkeypatch):
    rebuild_after(monkeypatch, exporting, "megatron_index", site.hold_out_more)
    with pytest.raises(SgtError, match=f"val/block_00000.npy .*{REBUILT}"):
        exporting.export(site.url, "megatron", site.project.folder / "export")


@on("disk")
def test_an_export_names_a_block_that_is_gone(site):
    site.remove(BLOCK)
    with pytest.raises(SgtError, match=f"{BLOCK} is missing"):
        exporting.export(site.url, "llmc", site.project.folder / "export")


@on("disk", "s3", "hub")
def test_verify_does_not_take_a_rebuild_for_damage(site, monkeypatch):
    rebuild_after(monkeypatch, SplitCheck, "_check_block", site.add_a_shard)
    if site.url.startswith("hf://"):
        assert verify(site.url).faults == []
    else:
        with pytest.raises(SgtError, match=REBUILT):
            verify(site.url)
