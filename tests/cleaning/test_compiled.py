"""The compiled loops' machine code is cached in files, which may be damaged."""

import runpy
import sys
from types import ModuleType

import pytest

LOOP = """
from sgt_ray.characters import compiled

@compiled
def double(number):
    return 2 * number
"""


@pytest.mark.parametrize(("ending", "damage"), [("nbi", b""), ("nbc", bytes(99))])
def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch, ending, damage):
    monkeypatch.setitem(sys.modules, "loop", ModuleType("loop"))
    (file := tmp_path / "loop.py").write_text(LOOP)
    assert runpy.run_path(str(file), run_name="loop")["double"](2) == 4
    [cached] = tmp_path.glob(f"__pycache__/*.{ending}")
    cached.write_bytes(damage)
    assert runpy.run_path(str(file), run_name="loop")["double"](3) == 6
    assert cached.read_bytes() != damage
