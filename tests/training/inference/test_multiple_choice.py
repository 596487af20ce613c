import random

import pandas as pd
import pytest
import torch

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.inference.exams import Question, read_exam
from sgt_ray.training.inference.multiple_choice import wilson
from tests.helpers import in_process, succeed, write_rows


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
    exam = [(q.text, q.choices, q.right) for q in read_exam(tmp_path / "exam.csv").questions]
    assert exam == [("q\n", ["x", "y", "z"], 2), ("r\n", ["x", "y"], 0)]


def test_an_ambiguous_or_wrong_answer_is_never_guessed():
    row = {"question": "q", "choices": ["x", "y", "z"], "answer": 1}
    with pytest.raises(SgtError, match="--answers from0 or --answers from1"):
        read_exam([row])
    assert read_exam([row], "from1").questions[0].right == 0
    with pytest.raises(SgtError, match="row 2: the answer 'w' names none"):
        read_exam([row, row | {"answer": "w"}])


def test_wilsons_interval_has_its_defining_property():
    for end in wilson(81, 263):
        assert abs(81 / 263 - end) == pytest.approx(1.96 * (end * (1 - end) / 263) ** 0.5)


TEXTS = ["x", "y y", "z"]
LABELLED = [{"label": label, "text": text} for label, text in zip("123", TEXTS, strict=True)]
LAYOUTS = {
    "arc": {
        "id": "a",
        "question": "q",
        "choices": {"text": TEXTS, "label": [*"ABC"]},
        "answerKey": "B",
    },
    "arc's own": {"question": {"stem": "q", "choices": LABELLED}, "answerKey": "2"},
    "labelled": {"question": "q", "choices": LABELLED, "answer": "2"},
    "by letter": {"question": "q", "options": dict(zip("ABC", TEXTS, strict=True)), "answer": "b"},
    "in cells": {"question": "q", **dict(zip("ABC", LABELLED, strict=True)), "answer": "2"},
    "mmlu": {"question": "q", "subject": "s", "choices": TEXTS, "answer": 1},
    "jcqa": {"question": "q", **{f"choice{i}": text for i, text in enumerate(TEXTS)}, "label": 1},
}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "csv of parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts_as_pandas_saves_them(tmp_path, layout, form):
    table, path = pd.DataFrame([LAYOUTS[layout]]), tmp_path / f"exam.{form.split()[0]}"
    table.to_parquet(tmp_path / "exam.parquet")
    table.to_json(tmp_path / "exam.jsonl", orient="records", lines=True)
    (pd.read_parquet(tmp_path / "exam.parquet") if "of" in form else table).to_csv(
        tmp_path / "exam.csv"
    )
    [question] = read_exam(path).questions
    assert (question.text, question.choices, question.right) == ("q\n", TEXTS, 1)


def test_a_context_comes_first_and_hellaswag_is_continued():
    row = {"id": 1, "context": "c", "question": "q", "choices": TEXTS, "answer": "z"}
    assert read_exam([row]) == ([Question("row 1", "c\nq\n", TEXTS, 2)], ["id"])
    assert read_exam([row], prompt="{id}: {question} A: ").questions[0].text == "1: c\nq A: "
    row = {"activity_label": "Tea", "ctx": "Boil. he", "ctx_a": "Boil.", "ctx_b": "he"}
    [question] = read_exam([row | {"endings": ["pours [title] Sip", "b"], "label": "1"}]).questions
    assert question == Question("row 1", "Tea: Boil. He ", ["pours. Sip", "b"], 1)


def test_each_part_of_a_question_is_read_once_and_as_it_is():
    def first(prompt=None, **row):
        return read_exam([{"question": "q", "answer": "B"} | row], prompt=prompt).questions[0]

    assert first("{context}|{question}", context="c", choices=TEXTS).text == "c|q"
    assert first(ctx="['c', 'd']", choices="[1 2 3]") == Question("row 1", "c\nd\nq\n", [*"123"], 1)
    assert first(endings=["a[0]", "a[1]"]).choices == ["a[0]", "a[1]"]
    with pytest.raises(SgtError, match="row 1: the choices must be a list"):
        first(choices=4)
    with pytest.raises(SgtError, match="more than one way"):
        first(subject="s", choices=["1", "2", "3"], answer="2")


def test_a_csv_without_a_header_serves_eval_and_decontaminate(project, inline, configure, capsys):
    (folder := project.folder / "jmmlu").mkdir()
    question = "次のうち、最も大きい数はどれですか。"
    for name in "ab":
        (folder / f"{name}.csv").write_text(f'{name}{question},1,2,"3,000",4,C\n', "utf-8-sig")
    columns = ["question", *"ABCD", "answer"]
    train(config := configure(steps=0), quiet=True)
    result = in_process(capsys, "eval", config.output, folder, "--columns", ",".join(columns))
    assert (result["questions"], result["chance"]) == (2, 0.25)
    with pytest.raises(SgtError, match="`columns` has 2 names, and its first row 6"):
        succeed("eval", config.output, folder, "--columns", "question,answer")
    project.add("a", ["Other text", f"a{question}"])
    project.build(decontaminate={"path": "jmmlu/a.csv", "columns": columns})
    assert project.texts() == ["Other text"]


@pytest.mark.transformers
@pytest.mark.parametrize("kind", ["sentencepiece", "gpt2"])
@pytest.mark.parametrize("prompt", ["{question}\n", "Question: {question}\nAnswer: "])
def test_accuracies_are_those_of_the_harness(
    project, inline, configure, capsys, pieces, small_gpt2, kind, prompt
):
    """The oracle follows that library's description of `loglikelihood`, on the export."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    project.add("a", ["a cat x t user"] * 200)
    keys = {"tokenizer": str(pieces / "legacy") if kind == "sentencepiece" else small_gpt2}
    project.build(**keys, allow="lossy_tokenizer")
    train(config := configure(data=str(project.output), steps=0), quiet=True)
    succeed(
        "export", config.output, "--format", "transformers", "--to", to := project.folder / "hf"
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(to), AutoTokenizer.from_pretrained(to)
    rng, words = random.Random(0), ["a", "cat", "user", "x", "t", "assistant"]
    prompt = prompt.replace("Question", "Q").replace("Answer", "a") if "piece" in kind else prompt

    def phrase():
        return " ".join(rng.choices(words, k=rng.randrange(1, 3)))

    def log_likelihood(context, choice):
        asked = tokenizer(context.rstrip()).input_ids
        rest = tokenizer(context + choice).input_ids[len(asked) :]
        scores = model(torch.tensor([asked + rest])).logits[0, len(asked) - 1 : -1].log_softmax(-1)
        return scores[range(len(rest)), rest].sum().item()

    rows = [{"question": phrase(), "choices": [phrase() for _ in "abc"]} for _ in range(20)]
    for name, divisor in {"acc": lambda _: 1, "acc_norm": len}.items():
        for row in rows:
            text = prompt.format(**row)
            scores = [log_likelihood(text, one) / divisor(one) for one in row["choices"]]
            row["answer"] = "ABC"[scores.index(max(scores))]
        exam = write_rows(project.folder / "exam.jsonl", rows)
        capsys.readouterr()
        options = [] if prompt == "{question}\n" else ["--prompt", prompt]
        result = in_process(capsys, "eval", config.output, exam, *options)
        assert result[name] == 1 > min(result["acc"], result["acc_norm"])


def test_a_model_that_cannot_read_the_text_gets_no_score(
    project, inline, configure, capsys, pieces
):
    project.add("a", ["a cat x t user"] * 200)
    project.build(tokenizer=str(pieces / "legacy"), allow="lossy_tokenizer", output="own")
    train(config := configure(data="own", steps=0), quiet=True)
    project.add("a", [f"Ελληνικά {i}" for i in range(200)])
    project.build(validation_tokens=500)
    exam = [{"question": "Ελλάς", "choices": ["α", "β"], "answer": "B"}]
    for data in (project.output, write_rows(project.folder / "exam.jsonl", exam)):
        with pytest.raises(SgtError, match=r"cannot read.*unknown token"):
            succeed("eval", config.output, data)
