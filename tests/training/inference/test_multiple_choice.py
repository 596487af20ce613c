import pytest

from sgt_ray import SgtError
from sgt_ray.training.inference.multiple_choice import read_exam, wilson


@pytest.mark.parametrize(
    "text",
    [
        "n,question,A,B,C,answer\n1,q,x,y,z,c\n2,r,x,y,,A",
        "question,choice1,choice2,choice3,label\nq,x,y,z,2\nr,x,y,,0",
        "Question,Option 1,Option 2,Option 3,Correct\nq,x,y,z,3\nr,x,y,,1",
        'question,choices,answer\nq,"[""x"",""y"",""z""]",z\nr,"[""x"",""y""]",x',
    ],
)
def test_the_ways_to_write_an_exam(tmp_path, text):
    (tmp_path / "exam.csv").write_text(text)
    exam = [(q.text, q.choices, q.right) for q in read_exam(tmp_path / "exam.csv")]
    assert exam == [("q", ["x", "y", "z"], 2), ("r", ["x", "y"], 0)]


def test_an_ambiguous_or_wrong_answer_is_never_guessed():
    row = {"question": "q", "choices": ["x", "y", "z"], "answer": 1}
    with pytest.raises(SgtError, match="--answers from0 or --answers from1"):
        read_exam([row])
    assert read_exam([row], "from1")[0].right == 0
    with pytest.raises(SgtError, match="row 2: the answer 'w' names none"):
        read_exam([row, row | {"answer": "w"}])


def test_wilsons_interval_has_its_defining_property():
    for end in wilson(81, 263):
        assert abs(81 / 263 - end) == pytest.approx(1.96 * (end * (1 - end) / 263) ** 0.5)
