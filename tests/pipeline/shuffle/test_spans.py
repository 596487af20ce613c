import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray.pipeline.shuffle.spans import gather, place

SPANS = st.lists(st.tuples(st.integers(0, 499), st.integers(1, 5) | st.integers(1, 500)))


@given(SPANS, st.sampled_from(["<u2", "<u4"]))
def test_short_and_long_spans_are_gathered_in_turn(spans, dtype):
    starts, lengths = np.array(spans, np.int64).reshape(-1, 2).T
    content = b"".join(gather(np.arange(1000, dtype=dtype), starts, lengths))
    expected = [token for start, length in spans for token in range(start, start + length)]
    assert np.frombuffer(content, dtype).tolist() == expected
    target = np.zeros(len(expected), dtype)
    place(np.arange(1000, dtype=dtype), starts, lengths, target, np.cumsum(lengths) - lengths)
    assert target.tolist() == expected
