import json
import struct

import numpy as np
import pytest

from sgt_ray import SgtError
from sgt_ray.blocks.export import export, megatron_index
from tests.helpers import byte_tokenizer, flip, stream


def read_index(content):
    magic, version, code, count, documents = struct.unpack_from("<9sQBQQ", content)
    assert (magic, version, documents) == (b"MMIDIDX\0\0", 1, count + 1)
    lengths = np.frombuffer(content, "<i4", count, 34)
    offsets = np.frombuffer(content, "<i8", count, 34 + 4 * count)
    assert np.frombuffer(content, "<i8", -1, 34 + 12 * count).tolist() == list(range(count + 1))
    return {8: "<u2", 4: "<i4"}[code], lengths, offsets


@pytest.mark.parametrize(("extra", "magic"), [(0, [20240520, 1]), (70_000, [20240801, 7])])
def test_both_formats_hold_our_documents(project, inline, extra, magic):
    (project.folder / "bytes.json").write_text(json.dumps(byte_tokenizer(extra)))
    texts = project.add("a", 60)
    project.build(block_tokens=1000, validation_tokens=300)
    to, found = project.folder / "export", []
    export(project.output, "megatron", to)
    export(project.output, "llmc", to)
    for split in ("train", "val"):
        dtype, lengths, offsets = read_index((to / f"{split}.idx").read_bytes())
        for length, offset in zip(lengths, offsets, strict=True):
            *text, eos = np.fromfile(to / f"{split}.bin", dtype, length, offset=offset)
            found.append(bytes(map(int, text)).decode())
            assert eos == 256 + extra

        files = sorted(to.glob(f"{split}_*.bin"))
        bodies = [np.fromfile(file, dtype, offset=1024) for file in files]
        assert np.array_equal(np.concatenate(bodies), stream(project.output, split))
        for file, body in zip(files, bodies, strict=True):
            assert np.fromfile(file, "<i4", 256).tolist() == [*magic, len(body), *[0] * 253]
    assert sorted(found) == sorted(texts)

    with pytest.raises(SgtError, match="--overwrite"):
        export(project.output, "llmc", to)
    flip(project.output / "train/block_00001.npy", 300)
    with pytest.raises(SgtError, match=r"block_00001.npy is damaged"):
        export(project.output, "megatron", to, overwrite=True)


def test_offsets_pass_two_to_the_31():
    lengths = [
        np.array([2**30, 2**30, 5], np.int32),
        np.array([], np.int32),
        np.array([7], np.int32),
    ]
    offsets = read_index(b"".join(megatron_index(lengths, 2)))[2]
    assert offsets.tolist() == [0, 2**31, 2**32, 2**32 + 10]
