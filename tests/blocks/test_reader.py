import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import Blocks, SgtError
from tests.helpers import stream


@pytest.fixture
def output(project, inline):
    project.add("a", 20)
    project.build(block_tokens=100, total_tokens=950)
    return project.output


def test_slices_equal_those_of_the_joined_blocks(output):
    blocks, tokens = pickle.loads(pickle.dumps(Blocks(output))), stream(output)

    @given(st.slices(1000), st.integers(-950, 949))
    def check(some, position):
        assert np.array_equal(blocks[some], tokens[some])
        assert blocks[position] == tokens[position]

    check()
    assert len(blocks) == 950
    with pytest.raises(IndexError):
        blocks[950]


@pytest.mark.process
def test_reading_imports_neither_ray_nor_torch(output):
    program = "import sys, sgt_ray; sgt_ray.Blocks(sys.argv[1])[5:205]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, output], text=True).split()
    assert "numpy" in modules and not {"ray", "torch"} & set(modules)


def test_what_is_missing_is_named(output):
    with pytest.raises(SgtError, match="no split 'val'"):
        Blocks(output, "val")
    with pytest.raises(SgtError, match=r"has no manifest.json"):
        Blocks(output / "train")
    np.save(output / "train/block_00001.npy", np.zeros(7, np.uint16))
    with pytest.raises(SgtError, match=r"block_00001.npy is missing or damaged"):
        Blocks(output)[90:110]
