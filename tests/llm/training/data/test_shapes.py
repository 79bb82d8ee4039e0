"""Each shape of record puts the loss on its answers, and a bad one is reported with its line."""

import json
import random
import re

import numpy as np
import pytest

from tests.llm.training.data.corpora import chat, jsonl, learnt, read, shown
from warpwave.llm.training.data.shapes import Chat, parse

ASKED, ANSWERED = chat("Q", "A")["messages"]
SYSTEM = {"role": "system", "content": "S"}
ONE = "<start><turn>user:Q<done>\n<turn>assistant:«A<done>»"
TWO = ONE + "\n<turn>user:R<done>\n<turn>assistant:«B<done>»"
LAST = ONE.replace("«", "").replace("»", "") + TWO.removeprefix(ONE)
WITH_SYSTEM = ONE.replace("<start>", "<start><turn>system:S<done>\n")
WITH_INPUT = ONE.replace("Q", "Q\n\nI")
CALLED = (
    '<start>add<turn>user:Q<done>\n<turn>assistant:«add{"x": 1}<done>»\n<turn>tool:{"sum": 1}<done>\n'
    "<turn>assistant:«A<done>»"
)
CALL = {"name": "add", "arguments": {"x": 1}}


def share_gpt(*turns, **fields):
    return {"conversations": [{"from": name, "value": text} for name, text in turns], **fields}


SHAPES = {
    "text": ({"text": "The cat", "id": 3}, "<start>«The cat<end>»"),
    "string": ("The cat", "<start>«The cat<end>»"),
    "closed text": ("The cat<end>", "<start>«The cat<end>»"),
    "completion": ({"prompt": "Q:", "completion": " A"}, "<start>Q:« A<end>»"),
    "completion, opened and closed": ({"prompt": "<start>Q:", "completion": " A<end>"}, "<start>Q:« A<end>»"),
    "completion, no prompt": ({"prompt": "", "completion": "Q A"}, "<start>«Q A<end>»"),
    "completion, a number": ({"prompt": "Q:", "completion": 42}, "<start>Q:«42<end>»"),
    "completion, with its source": ({"prompt": "Q:", "completion": "A", "question": "Q"}, "<start>Q:«A<end>»"),
    "messages": (chat("Q", "A", "R", "B"), TWO),
    "messages, unanswered end": (chat("Q", "A", "R"), ONE),
    "messages, system": ({"messages": [SYSTEM, ASKED, ANSWERED]}, WITH_SYSTEM),
    "messages, system field": (chat("Q", "A", system="S"), WITH_SYSTEM),
    "messages, parts": (chat([{"type": "text", "text": "Q"}], [{"type": "output_text", "text": "A"}]), ONE),
    "messages, as a string": ({"messages": json.dumps([ASKED, ANSWERED])}, ONE),
    "messages, bare": ([ASKED, ANSWERED], ONE),
    "messages, beside a prompt": (chat("Q", "A", prompt="Q"), ONE),
    "messages, weight": ({"messages": [ASKED, ANSWERED | {"weight": 0}, *chat("R", "B")["messages"]]}, LAST),
    "messages, greeting": (
        {"messages": [{"role": "assistant", "content": "Hi"}, ASKED, ANSWERED]},
        ONE.replace("<start>", "<start><turn>assistant:Hi<done>\n"),
    ),
    "messages, gaps of a table": (chat("Q", "A", text=None, system=float("nan"), tools=None), ONE),
    "messages, blank text": (chat("Q", "A", text=""), ONE),
    "messages, beside an array": (chat("Q", "A", embedding=np.zeros(3)), ONE),
    "ShareGPT": (share_gpt(("human", "Q"), ("gpt", "A"), ("human", "R"), ("gpt", "B")), TWO),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, WITH_INPUT),
    "Alpaca, no input": ({"instruction": "Q", "input": "", "output": "A", "system": "S"}, WITH_SYSTEM),
    "Alpaca, history": ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, TWO),
    "Alpaca, written out too": ({"instruction": "Q", "output": "A", "prompt": "### Q ### A"}, ONE),
    "Dolly": ({"instruction": "Q", "context": "I", "response": "A"}, WITH_INPUT),
    "question": ({"question": "Q", "answer": "A"}, ONE),
    "TRL": ({"prompt": chat("Q", "A", "R")["messages"], "completion": [ANSWERED | {"content": "B"}]}, LAST),
    "TRL, plain answer": ({"prompt": [ASKED], "completion": "A"}, ONE),
    "OpenAI's tools": (
        {
            "tools": [{"type": "function", "function": {"name": "add"}}],
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"x":1}'}}]},
                {"role": "tool", "content": {"sum": 1}},
                ANSWERED,
            ],
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        share_gpt(
            *[("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", '{"sum": 1}'), ("gpt", "A")],
            tools='[{"name": "add"}]',
        ),
        CALLED,
    ),
}


@pytest.mark.parametrize(("record", "wanted"), SHAPES.values(), ids=SHAPES)
def test_the_loss_is_on_the_answers_alone(source, record, wanted):
    assert learnt(record, source) == ([wanted], [])


def test_one_file_may_mix_shapes(source):
    records, wanted = zip(*SHAPES.values(), strict=True)
    result = read(records, source)
    assert sorted(shown(result.training + result.held_out, source)) == sorted(wanted)


def test_an_instruction_needs_no_chat_template_and_a_conversation_does(base):
    texts, (note,) = learnt({"instruction": "R", "output": "B", "history": [["Q", "A"]], "system": "S"}, base)
    turn = "\n\n### Instruction:\n{}\n\n### Response:\n«{}<end>»"
    assert texts == ["<start>S" + turn.format("Q", "A") + turn.format("R", "B")]
    assert "has no chat template: 8, first at item 1" in note
    with pytest.raises(ValueError, match=r"item 1: .* has no chat template; use an instruction-tuned model"):
        read([chat("Q", "A")], base)


@pytest.mark.parametrize(
    ("record", "wanted", "note"),
    [
        ({"text": "Q A", "instruction": "Q", "output": "A"}, ["<start>«Q A<end>»"], "as plain text, prompt and all"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, ["<start>Q«A<end>»"], '"system" field is not used'),
        ({"prompt": "Q", "completion": "A", "input": "I"}, ["<start>Q«A<end>»"], '"input" field is not used'),
        ({"prompt": "Q", "completion": " "}, [], "left out, since they have no answer"),
        (chat("Q", ""), [], "left out, since they have no answer"),
    ],
)
def test_what_is_not_learnt_as_it_may_be_meant_is_said_once(source, tmp_path, record, wanted, note):
    (path := tmp_path / "data.jsonl").write_text(jsonl([chat("Q", "A"), record] * 3))
    result = read(path, source)
    assert set(shown(result.training + result.held_out, source)) == {ONE, *wanted}
    (said,) = result.notes
    assert note in said
    assert said.endswith(": 3, first at line 2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ("{'text': 'a'}", "straight double quotes"),
        ("{“text”: “a”}", "straight double quotes"),
        ('{"text": "a", }', "trailing comma before"),
        ("// notes", "a comment"),
        ("```json", "a Markdown fence"),
        ('{"text": "a}', "not valid JSON"),
        (7, "the text must be a string, got 7"),
        ({"text": ["a"]}, "the text must be a string"),
        ({"body": "a"}, 'no "text" field, only ["body"]; it needs "text", or "messages"'),
        ({"prompt": "Q"}, 'has "prompt" and no "completion", only ["prompt"]'),
        ({"instruction": "Q", "input": "I"}, 'has "instruction" and no "output"'),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 'only ["prompt", "chosen", "rejected"]'),
        ({"prompt": "Q", "completion": None}, '"completion" must be a string, got null'),
        ({"instruction": "Q", "output": {"a": 1}}, '"output" must be a string'),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "[question, answer] pairs"),
        ('{"prompt": "\\ud83d", "completion": "A"}', "half of a surrogate pair"),
        ([ASKED, ANSWERED], "the record is one message"),
        ({"messages": "Q"}, '"messages" must be a list'),
        ({"messages": []}, "no message from the assistant"),
        (chat("Q"), "no message from the assistant"),
        ({"messages": [ASKED, "A"]}, "message 2 must be an object"),
        ({"messages": [ASKED, {"content": "A"}]}, 'message 2 has no "role"'),
        ({"messages": [ASKED, {"role": "assistant"}]}, 'message 2 has no "content"'),
        ({"messages": [ASKED, ANSWERED | {"role": "narrator"}]}, 'message 2 has the role "narrator"'),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "must be 0 or 1, got 0.5"),
        ({"messages": [ASKED, ANSWERED | {"tool_calls": [{}]}]}, 'a tool call of message 2 has no "name"'),
        ({"messages": [ASKED, ANSWERED | {"tool_calls": [CALL | {"arguments": "{x"}]}]}, "must be JSON"),
        (chat([{"type": "image_url"}], "A"), "only text can be trained on"),
        (chat("Q", "A", tools=["add"]), 'each of "tools" must be an object'),
    ],
)
def test_a_bad_line_is_reported_with_its_number(source, tmp_path, line, message):
    good = jsonl([chat("Q", "A")])
    (path := tmp_path / "data.jsonl").write_text(
        f"{good}\n{line if isinstance(line, str) else json.dumps(line)}\n{good}"
    )
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: .*{re.escape(message)}"):
        read(path, source)


def damaged(value, choose):
    """With one part, at any depth, replaced."""
    if isinstance(value, dict | list) and value and choose.random() < 0.8:
        key, value = choose.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
        value[key] = damaged(value[key], choose)
        return value
    return choose.choice([None, True, 0, 1.5, "", "x", "[", "[1]", [], [[]], [None], ["x"], {}, {"text": 1}, ASKED])


def test_a_damaged_record_is_read_or_refused_and_never_crashes():
    choose, refused = random.Random(0), 0
    for _ in range(5000):
        try:
            shape = parse(damaged(choose.choice(list(SHAPES.values()))[0], choose))
        except ValueError:
            refused += 1
            continue
        if isinstance(shape, Chat):
            assert all(isinstance(message["content"], str) for message in shape.messages)
            assert all(shape.messages[index]["role"] == "assistant" for index in shape.answers)
    assert 1000 < refused < 4000
