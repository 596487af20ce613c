"""Each kind of chat template, in small, and what is taught under it. « » enclose targets."""

import json
from dataclasses import replace
from itertools import groupby

import pytest

from sgt_ray import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.training import SFTDataset
from sgt_ray.training.chat.prompting import ChatPrompting
from tests.helpers import EOS, byte_tokenizer

pytestmark = pytest.mark.transformers

TOKENS = ["<go>", "<end>", "<said>", "<call>", "<ret>", "<U>", "<A>", "<O>", "<r>", "</r>"]
TOKENS += ["<think>", "</think>", "<plan>"]


def tokenizer_with(template, is_special=True, **config):
    spec = byte_tokenizer()
    for id, token in enumerate(TOKENS, 257):
        spec["model"]["vocab"][token] = id
        own = {"id": id, "content": token, "special": is_special}
        spec["added_tokens"].append(spec["added_tokens"][0] | own)
    config |= {"chat_template": template, "eos_token": "<|endoftext|>"}
    return Tokenizer("made", json.dumps(spec).encode(), EOS, 257 + len(TOKENS), config=config)


def taught(tokenizer, row, **options):
    row = {"messages": row} if isinstance(row, list) else row
    dataset = SFTDataset([row], tokenizer, 999, **{"chat_template": "auto"} | options)
    [(ids, is_target)], decode = dataset.examples, Encoder(tokenizer).decode
    runs = groupby(zip(ids.tolist(), is_target, strict=True), lambda pair: pair[1])
    return "".join(
        ("«{}»" if is_one else "{}").format(decode([id for id, _ in run])) for is_one, run in runs
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", arguments=None, **more):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {
        "role": "assistant",
        "content": text,
        **({"tool_calls": [call]} if arguments else {}),
        **more,
    }


def each(body, end=""):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{end}"


RESULT = {"role": "tool", "content": "42"}
TALK = [user("q"), assistant("a"), user("r"), assistant("b")]
CALLING = [user("q"), assistant(arguments={"x": 1}), RESULT, assistant("a")]
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
ASKING = "{{ '<go>assistant:' if add_generation_prompt }}"
PLAIN = each("<go>{{ m.role }}:{{ m.content }}" + CALLS + "<end>", ASKING)
TWO_TOKENS = each(
    "<go>{{ m.role }}:{{ m.content }}{{ '<said>' if m.role == 'assistant' }}<end>", ASKING
)
NEXT_ROLE = each(
    "{{ {'user': '<U>', 'assistant': '<A>', 'tool': '<O>'}[m.role] }}{{ m.content }}" + CALLS,
    "{{ '<A>' if add_generation_prompt }}",
)
RESULT_WITHIN = each(
    "{% if m.role == 'user' %}<go>user:{{ m.content }}<end>{% elif m.role == 'assistant' %}"
    "{{ '<go>assistant:' if loop.previtem.role != 'tool' }}" + CALLS + "{% if m.tool_calls %}<call>"
    "{% if not loop.last %}<r>{{ loop.nextitem.content }}</r>{% endif %}"
    "{% else %}{{ m.content }}<end>{% endif %}{% endif %}",
    "{{ '<go>assistant:' if add_generation_prompt and messages[-1].role != 'tool' }}",
)
# As in gpt-oss, a thought goes once an answer follows, and the last turn has an end of its own.
HARMONY = each(
    "{% if m.role != 'assistant' %}<go>{{ m.role }}:{{ m.content }}<end>{% else %}"
    "{% if m.thinking and loop.last %}<go>assistant hm:{{ m.thinking }}<end>{% endif %}"
    "<go>assistant{% if m.tool_calls %} to=" + CALLS + "<call>{% else %} final:{{ m.content }}"
    "{{ '<ret>' if loop.last and not add_generation_prompt else '<end>' }}{% endif %}{% endif %}",
    "{{ '<go>assistant' if add_generation_prompt }}",
)
THINKING = each(
    "<go>{{ m.role }}:{% if m.reasoning_content and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>",
    ASKING,
)
PARTS = [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}]
SHAREGPT = [
    {"from": "human", "value": "q"},
    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    {"from": "observation", "value": {"y": 2}},
]
MARKED = each(
    "<go>{{ m.role }}:{% if m.role == 'assistant' %}(note){% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>",
    ASKING,
)


@pytest.mark.parametrize("is_special", [True, False])
@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            TWO_TOKENS,
            TALK,
            "<go>user:q<end><go>assistant:«a<said><end>»<go>user:r<end><go>assistant:«b<said><end>»",
        ),
        (NEXT_ROLE, TALK, "<U>q<A>«a<U>»r<A>«b<U>»"),
        (
            NEXT_ROLE,
            [user("q"), assistant("<think>t</think>")] * 2,
            "<U>q<A>«<think>t</think><U>»q<A>«<think>t</think><U>»",
        ),
        (
            HARMONY,
            [user("q"), assistant("a</think>")],
            "<go>user:q<end><go>assistant« final:a</think><ret>»",
        ),
        (
            PLAIN,
            {"conversations": SHAREGPT},
            '<go>user:q<end><go>assistant:«f{"x": 1}<end>»<go>tool:{"y": 2}<end>',
        ),
        (
            THINKING,
            [user("q"), assistant(PARTS)],
            "<go>user:q<end><go>assistant:«<think>t</think>a<end>»",
        ),
        (
            THINKING,
            [user("q"), assistant(None, thought="t", refusal="no")],
            "<go>user:q<end><go>assistant:«<think>t</think>no<end>»",
        ),
        (NEXT_ROLE, CALLING, '<U>q<A>«f{"x": 1}<O>»42<A>«a<U>»'),
        (NEXT_ROLE, CALLING[:2], '<U>q<A>«f{"x": 1}<O>»'),
        (RESULT_WITHIN, CALLING, '<go>user:q<end><go>assistant:«f{"x": 1}<call><r>»42</r>«a<end>»'),
        (
            HARMONY,
            [
                user("q"),
                assistant(arguments={"x": 1}, thinking="t"),
                RESULT,
                assistant("a", thinking="u"),
            ],
            '<go>user:q<end><go>assistant« to=f{"x": 1}<call>»<go>tool:42<end>'
            "<go>assistant« hm:u<end><go>assistant final:a<ret>»",
        ),
        (HARMONY, TALK[:3], "<go>user:q<end><go>assistant« final:a<end>»<go>user:r<end>"),
        (
            THINKING,
            [user("q"), assistant("<think>t</think>a"), user("r"), assistant("b", reasoning="u")],
            "<go>user:q<end><go>assistant:«a<end>»<go>user:r<end><go>assistant:«<think>u</think>b<end>»",
        ),
        (
            MARKED,
            [user("q"), assistant("a", weight=0), *TALK[2:]],
            "<go>user:q<end><go>assistant:(note)a<end><go>user:r<end><go>assistant:(note)«b<end>»",
        ),
        (
            PLAIN.replace(ASKING, "<go>assistant:"),
            TALK[:2],
            "<go>user:q<end><go>assistant:«a<end>»<go>assistant:",
        ),
    ],
    ids=range(15),
)
def test_what_is_taught(template, messages, expected, is_special):
    assert taught(tokenizer_with(template, is_special), messages) == expected


@pytest.mark.parametrize(
    ("template", "stops"),
    [(TWO_TOKENS, ["<end>"]), (NEXT_ROLE, ["<U>", "<O>"]), (HARMONY, ["<ret>", "<call>"])],
    ids=range(3),
)
def test_generation_stops_where_a_turn_does(template, stops):
    tokenizer = tokenizer_with(template)
    prompting = ChatPrompting(tokenizer, None)
    assert list(map(tokenizer.spelling, prompting.stop_ids)) == [*stops, "<|endoftext|>"]
    assert prompting.answer_in("a<said>") == ("a" if template == TWO_TOKENS else "a<said>")


@pytest.mark.parametrize("end", ["", "\n\n", "<|eot|>", "{{ sep_token }}"])
def test_a_turn_without_an_end_token_is_refused(end):
    tokenizer = tokenizer_with(each("{{ m.role }}:{{ m.content }}" + end))
    with pytest.raises(SgtError, match=r"allow: \[endless_turns\]"):
        taught(tokenizer, TALK)
    assert "assistant:«a" in taught(tokenizer, TALK, allow="endless_turns")


def test_a_row_with_tools_gets_the_template_for_them():
    tokenizer = tokenizer_with(
        PLAIN, **{"chat_template:tool_use": "{{ tools[0].function.name }}" + PLAIN}
    )
    row = {"messages": TALK[:2], "tools": [{"function": {"name": "g"}}]}
    assert taught(tokenizer, row) == "g" + taught(tokenizer, TALK[:2])


@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
@pytest.mark.parametrize("written", ["arguments | tojson", "arguments", "arguments + ''"])
def test_arguments_are_written_once_whichever_form_the_template_wants(arguments, written):
    tokenizer = tokenizer_with(PLAIN.replace("arguments | tojson", written))
    assert '«f{"x": "é"}<end>»' in taught(tokenizer, [user("q"), assistant(arguments=arguments)])


@pytest.mark.parametrize("is_special", [True, False])
@pytest.mark.parametrize("options", [{}, {"chat_template": None, "template": "<go>{prompt}<end>"}])
def test_a_users_own_tokens_come_from_the_data_and_framing_does_not(is_special, options):
    tokenizer = tokenizer_with(THINKING + "{% if '<plan>' in messages %}{% endif %}", is_special)
    row = {"prompt": "<plan>", "answer": "<think>t</think>a<end><go><|endoftext|>"}
    [(ids, _)] = SFTDataset([row], tokenizer, **{"chat_template": "auto"} | options).examples
    tokens = [tokenizer.spelling(id) for id in ids if id >= EOS]
    assert [tokens.count(one) for one in ("<plan>", "<think>", "</think>")] == [1, 1, 1]
    if is_special or not options:  # Without a chat template, only special tokens frame.
        assert tokens[-2] == "</think>"


@pytest.mark.parametrize(
    ("template", "row", "part"),
    [
        (PLAIN, [user("q"), assistant("a", reasoning_content="t")], "`reasoning`"),
        (PLAIN, {"prompt": "q", "answer": "a", "reasoning": "t"}, "`reasoning`"),
        (
            THINKING.replace("m.content if loop.last else ", ""),
            [user("q"), assistant("t</think>a")],
            "`reasoning`",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": TALK, "system": "s"},
            "a system turn",
        ),
        (PLAIN.replace("in messages", "in messages if m.role != 'tool'"), CALLING, "a tool turn"),
        (PLAIN, {"messages": TALK, "tools": [{"name": "f"}]}, "`tools`"),
        (PLAIN, {"messages": TALK, "context": "c"}, "the column 'context'"),
        (PLAIN, {"prompt": "q", "answer": "a", "response": "other"}, "the column 'response'"),
        (PLAIN, [user("q") | {"context": "c"}, assistant("a")], "a message's `context`"),
        (None, [user("q") | {"images": ["i.png"]}, assistant("a")], "`images`"),
        (None, [*CALLING], "`tool_calls`"),
        (None, {"prompt": "q", "answer": "a", "thinking": "t"}, "`reasoning`"),
    ],
    ids=range(12),
)
def test_content_that_would_vanish_is_refused_in_any_row(template, row, part):
    rows = [{"messages": TALK}] * 3 + [{"messages": row} if isinstance(row, list) else row]
    options = {"chat_template": template and "auto"}
    with pytest.raises(SgtError, match=rf"row 4, {part} would not reach.*\[unused_content\]"):
        SFTDataset(rows, tokenizer_with(template or PLAIN), **options)
    assert (
        len(SFTDataset(rows, tokenizer_with(template or PLAIN), allow="unused_content", **options))
        == 4
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "context": "c", "answer": "a", "id": 3}, "q\n\nc>«a|»"),
        ({"instruction": "q", "input": "i", "context": "c", "output": "a"}, "q\n\ni\n\nc>«a|»"),
        (
            {"instruction": "r", "output": "b", "history": [["q", "a"]], "system": "s"},
            "s\n\nq>«a|»r>«b|»",
        ),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, "q>a|r>«b|»"),
        ({"prompt": str(TALK[:1]), "answer": str(TALK[1:2]), "label": "math"}, "q>«a|»"),
        ({"messages": str(TALK).replace("}, {", "}\n {"), "prompt": "q"}, "q>«a|»r>«b|»"),
        ({"messages": [TALK[0], TALK[1] | {"weight": "0"}, *TALK[2:]]}, "q>a|r>«b|»"),
        ({"prompt": "q", "answer": '[{"role": "admin"}]'}, 'q>«[{"role": "admin"}]|»'),
        ({"prompt": "q", "context": "['c', 'd']", "answer": 4}, "q\n\nc\n\nd>«4|»"),
        ({"prompt": "q", "answer": str(PARTS[1:])}, "q>«a|»"),
        (
            {
                "prompt": "r",
                "answer": "b",
                "history": "[array(['p', 'z'], dtype=object)\n array(['q', 'a'], dtype=object)]",
            },
            "p>«z|»q>«a|»r>«b|»",
        ),
        ({"prompt": f"{TALK[:1]} is?", "answer": str(TALK[0])}, f"{TALK[:1]} is?>«{TALK[0]}|»"),
    ],
    ids=range(12),
)
def test_every_part_of_a_row_is_used_without_a_chat_template(row, expected):
    tokenizer = replace(tokenizer_with(""), config={})
    found = taught(tokenizer, row, chat_template=None, template="{prompt}>")
    assert found.replace("<|endoftext|>", "|") == expected


@pytest.mark.parametrize(
    "mark",
    [{"label": False}, {"label": "FALSE"}, {"label": "FALSCH"}, {"label": 0.0}, {"weight": 0}],
)
@pytest.mark.parametrize("chat_template", [None, "auto"])
def test_a_row_that_is_marked_as_bad_is_not_taught(mark, chat_template):
    rows = [
        {"prompt": "q", "completion": "a", "label": True, "id": 1},
        {"prompt": "q", "completion": "b"} | mark,
    ]
    dataset = SFTDataset(rows, tokenizer_with(PLAIN), chat_template=chat_template)
    assert (len(dataset), dataset.counts.unwanted) == (1, 1) and "['id']" in dataset.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,response,label\nq,a,1\nr,b,0", r"`label` is 0 or 1.*\[unused_content\]"),
        ("prompt,answer\n,a\n,b", r"2 of 2 rows have no prompt.*\[lost_rows\]"),
        ("prompt,answer,,\nq,a,,\nr,b, but c,", r"line 3, the column 'unnamed: 2'"),
        ("prompt,answer\nq,\"['a', 'b']\"", r"line 2.*brackets.*\[lists_as_text\]"),
    ],
)
def test_a_table_that_may_mean_something_else_is_refused(tmp_path, text, message):
    (path := tmp_path / "rows.csv").write_text(text)
    with pytest.raises(SgtError, match=message):
        SFTDataset(path, tokenizer_with(PLAIN))


def test_a_header_in_another_case_than_columns_is_no_example(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Prompt,Answer\nq,a")
    assert len(SFTDataset(path, tokenizer_with(PLAIN), columns=["prompt", "answer"])) == 1


def test_a_choice_is_scored_without_what_every_turn_starts_with():
    tokenizer = tokenizer_with(HARMONY)
    sides = map(Encoder(tokenizer).decode, ChatPrompting(tokenizer, None).exchange("q\n", "end"))
    assert list(sides) == ["<go>user:q<end><go>assistant final:", "end"]
