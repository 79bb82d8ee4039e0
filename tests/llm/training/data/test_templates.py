"""Answers are found under chat templates with the habits of real models' own."""

import random

import pytest
from transformers import AutoTokenizer

from tests.llm.training.data.corpora import TURNS, chat, examples, learnt, read, save_tokenizer, shown
from warpwave.llm.training.data import IGNORED


def template(user="<user>{{ m.content }}", bot="<bot>{{ m.content }}<done>", prompt="<bot>", end=""):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{bot}{{% else %}}{user}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{end}{{% endif %}}"
    )


THOUGHTLESS = "{{ m.content.split('</think>')[-1] }}"
PLAIN, THOUGHT = chat("Q", "A", "R", "B"), chat("Q", "<think>T</think>A", "R", "<think>U</think>B")
CALLING = {"messages": [*chat("Q")["messages"], {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}]}
HABITS = {
    "no generation prompt": (
        template(user="[{{ m.content }}]", bot="{{ m.content }}<end>", prompt=""),
        [],
        PLAIN,
        ["[Q]«A<end>»[R]«B<end>»"],
    ),
    "trims, and repeats the question": (
        template(bot="<bot>{{ m.content | trim }}<done>"),
        [],
        chat("A", " A\n", "A", "A"),
        ["<user>A<bot>«A<done>»<user>A<bot>«A<done>»"],
    ),
    "ends the text after the last turn": (
        template(end="<end>"),
        ["<done>"],
        PLAIN,
        ["<user>Q<bot>«A<done>»<user>R<bot>«B<done>»"],
    ),
    "always prompts": (template(end="<bot>"), [], PLAIN, ["<user>Q<bot>«A<done>»<user>R<bot>«B<done>»"]),
    "stops at the second token": (
        template(bot="<bot>{{ m.content }}<done><turn>"),
        ["<turn>"],
        PLAIN,
        ["<user>Q<bot>«A<done><turn>»<user>R<bot>«B<done><turn>»"],
    ),
    "stops at the next turn": (
        template(bot="<bot>{{ m.content }}"),
        ["<user>"],
        PLAIN,
        ["<user>Q<bot>«A<user>»R<bot>«B<user>»"],
    ),
    "never closes a turn": (template(bot="<bot>{{ m.content }}"), [], chat("Q", "A"), ["<user>Q<bot>«A<end>»"]),
    "prompts for reasoning that is absent": (
        template(prompt="<bot><think>"),
        [],
        PLAIN,
        ["<user>Q<bot>«A<done>»<user>R<bot>«B<done>»"],
    ),
    "drops earlier reasoning": (
        template(bot=f"<bot>{{% if loop.last %}}{{{{ m.content }}}}{{% else %}}{THOUGHTLESS}{{% endif %}}<done>"),
        [],
        THOUGHT,
        ["<user>Q<bot>A<done><user>R<bot>«<think>U</think>B<done>»", "<user>Q<bot>«<think>T</think>A<done>»"],
    ),
    "drops all reasoning": (
        template(bot=f"<bot>{THOUGHTLESS}<done>", prompt="<bot><think>"),
        [],
        THOUGHT,
        ["<user>Q<bot><think>«T</think>A<done>»", "<user>Q<bot>A<done><user>R<bot><think>«U</think>B<done>»"],
    ),
    "writes the date": (
        """{% if strftime_now is defined %}{{ strftime_now('%F') + strftime_now(" %d %b") }}{% endif %}""" + template(),
        [],
        chat("Q", "A"),
        ["2026-01-01 01 Jan<user>Q<bot>«A<done>»"],
    ),
    "takes a call's arguments as a string": (
        template(
            bot="<bot>{{ m.content or m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}<done>"
        ),
        [],
        CALLING,
        ["<user>Q<bot>«f{}<done>»"],
    ),
    "joins a call to its content, unless that is null": (
        template(
            bot="<bot>{% if m.content is not none %}{{ '' + m.content }}{% endif %}"
            "{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}<done>"
        ),
        [],
        CALLING,
        ["<user>Q<bot>«f{}<done>»"],
    ),
}


@pytest.mark.parametrize(("jinja", "stops", "record", "wanted"), HABITS.values(), ids=HABITS)
def test_an_answer_is_learnt_as_the_model_would_write_it(tmp_path, jinja, stops, record, wanted):
    texts, notes = learnt(record, save_tokenizer(tmp_path, jinja, stops=stops))
    assert texts == wanted
    assert ["split into several examples" in note for note in notes] == [True] * (len(wanted) > 1)


def test_a_split_conversation_is_held_out_whole(tmp_path):
    source = save_tokenizer(tmp_path, HABITS["drops all reasoning"][0])
    result = read([chat(f"{i}?", "<think>T</think>A", "R", "B") for i in range(60)], source)
    training, held_out = ({text.partition("?")[0] for text in shown(part, source)} for part in result[:2])
    assert len(held_out) > 1
    assert len(training) + len(held_out) == len(training | held_out) == 60


def test_text_that_the_template_leaves_out_is_noted(tmp_path):
    source = save_tokenizer(tmp_path, template(user="{% if m.role == 'user' %}<user>{{ m.content }}{% endif %}"))
    _, (note,) = learnt(chat("Q", "A", system="Be brief."), source)
    assert "the chat template leaves out some text" in note


@pytest.mark.parametrize(
    ("jinja", "record", "message"),
    [
        ("Hello", PLAIN, "leaves out the messages"),
        ("{% for", PLAIN, "chat template refuses the conversation"),
        (
            "{{ raise_exception('No system role') if messages[0].role == 'system' else '' }}" + template(),
            chat("Q", "A", system="S"),
            "refuses the conversation: No system role",
        ),
        (template(), CALLING, "message 2 calls a tool"),
    ],
)
def test_a_conversation_that_the_template_cannot_write_is_refused(tmp_path, jinja, record, message):
    with pytest.raises(ValueError, match=f"item 2: .*{message}"):
        read(["The cat", record], save_tokenizer(tmp_path, jinja))


def assert_masks_are_transformers(source):
    """It finds the answers from marks in the template, which ours lacks."""
    marked = (
        "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<done>{% endgeneration %}{% else %}{{ m.content }}<done>{% endif %}"
        "{{ '' if loop.last else '\\n' }}{% endfor %}"
    )
    choose, words = random.Random(0), ["The cat", " sees", "é", "日", "🙂", "\n", "  ", "assistant:", "aaaa", "12"]
    records = [
        chat(*("".join(choose.choices(words, k=choose.randint(1, 5))) + "." for _ in range(2 * choose.randint(1, 3))))
        for _ in range(50)
    ]
    tokenizer, wanted = AutoTokenizer.from_pretrained(source), []
    for record in records:
        encoded = tokenizer.apply_chat_template(
            record["messages"], chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
        wanted.append((encoded["input_ids"], [token if answer else IGNORED for token, answer in pairs]))
    result = read(records, source, length=512)
    assert sorted(examples(result.training + result.held_out)) == sorted(wanted)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_random_conversations_have_the_masks_that_transformers_gives(tmp_path, kind):
    assert_masks_are_transformers(save_tokenizer(tmp_path, kind=kind))


@pytest.mark.slow
def test_so_they_have_under_a_real_tokenizer(tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=TURNS)
    except OSError as error:
        pytest.skip(f"cannot fetch GPT-2's tokenizer ({type(error).__name__})")
    tokenizer.add_tokens(["<turn>", "<done>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert_masks_are_transformers(tmp_path)


@pytest.mark.slow
def test_a_real_chat_model_learns_its_answers_and_their_ends():
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        AutoTokenizer.from_pretrained(source)
    except OSError as error:
        pytest.skip(f"cannot fetch SmolLM2's tokenizer ({type(error).__name__})")
    turn = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n«{}<|im_end|>»"
    wanted = "<|im_start|>system\nS<|im_end|>" + turn.format("A colour?", "Ochre 🙂") + turn.format("More?", "Teal.")
    assert learnt(chat("A colour?", "Ochre 🙂", "More?", "Teal.", system="S"), source) == ([wanted], [])
