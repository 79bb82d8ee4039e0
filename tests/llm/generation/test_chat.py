"""A conversation gives what a fresh run of its messages gives, and reads only what is new."""

import contextlib
import inspect
import itertools
import random
import sys
import warnings
from pathlib import Path

import pytest

from tests.llm.generation import checkpoints, talkers
from tests.llm.generation.talkers import answer, turns
from warpwave import llm

GREEDY = {"temperature": 0, "max_new_tokens": 6}
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(saved, device):
    return talkers.load(saved.folder, device)


def test_each_turn_reads_only_what_is_new_and_equals_a_fresh_run(saved, model):
    chat, said = model.chat("Be brief."), []
    for message in ["Hello there", "x" * 70, "né"]:  # The second crosses a page.
        said += [message, answer(saved.twin, SYSTEM + turns(*said, message), 6)]
        assert chat.reply(message, **GREEDY) == said[-1]
        assert chat.messages == SYSTEM + turns(*said)
        # Three marks surround a message. Before it come the opening, or the last reply's last token and its mark.
        assert chat.latest.prefilled == len(message.encode()) + 3 + (12 if len(said) == 2 else 2)


def test_an_edited_history_is_read_again_from_the_edit(saved, model):
    chat = model.chat()
    for message in ("first", "second"):
        chat.reply(message, **GREEDY)
    chat.messages[2]["content"] = "secure"
    wanted = answer(saved.twin, [*chat.messages, *turns("third")], 6)
    assert chat.reply("third", **GREEDY) == wanted
    assert chat.latest.prefilled == len("ure") + 1 + 8 + len("third") + 3

    del chat.messages[-2:]
    assert chat.reply("third", **GREEDY) == wanted
    assert chat.latest.prefilled == 1

    chat.messages = turns("another", "start")
    assert chat.reply("so", **GREEDY) == answer(saved.twin, turns("another", "start", "so"), 6)


def test_chats_and_other_calls_may_take_each_others_pages(saved, device):
    model = talkers.load(saved.folder, device, context=64)
    chats = [model.chat(), model.chat("Be brief.")]
    for message, chat in itertools.product(["one", "two"], chats):
        wanted, pieces = answer(saved.twin, chat.messages + turns(message), 6), chat.stream(message, **GREEDY)
        start = next(pieces)
        assert model.generate("meanwhile", **GREEDY) == talkers.continuation(saved.twin, "meanwhile", 6)
        assert start + "".join(pieces) == wanted


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_message(saved, device):
    chat, first, drops = talkers.load(saved.folder, device, context=128).chat("Be brief."), 0, 0
    for number in range(14):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reply = chat.reply(f"turn {number:02}", **GREEDY)
        if dropped := [str(warning.message) for warning in caught if "left out" in str(warning.message)]:
            first, drops = int(dropped[0].split()[2]), drops + 1
        elif number:
            assert chat.latest.prefilled == 12
        assert reply == answer(saved.twin, SYSTEM + chat.messages[1 + first : -1], 6)
    assert (drops, len(chat.messages)) == (2, 29)
    del chat.messages[1:]
    assert chat.reply("anew", **GREEDY) == answer(saved.twin, SYSTEM + turns("anew"), 6)


def nearly_full(saved, device):
    """A chat with room for a short message, and none for a long one."""
    chat = talkers.load(saved.folder, device, context=128, cache_tokens=256).chat()
    chat.messages += turns("a" * 30, "b" * 20, "c" * 20, "d" * 10)
    return chat


def take_back(chat, message):
    chat.reply(message, **GREEDY)
    del chat.messages[-2:]


@pytest.mark.parametrize(
    "attempt",
    [
        pytest.param(lambda chat, message: chat.alternatives([message], **GREEDY), id="an alternative"),
        pytest.param(lambda chat, message: chat.stream(message, **GREEDY), id="a stream that is never read"),
        pytest.param(take_back, id="a turn that is taken back"),
    ],
)
def test_a_long_message_that_does_not_stay_hides_no_turn_from_the_next(saved, device, attempt):
    chat = nearly_full(saved, device)
    with pytest.warns(UserWarning, match="the first 4 messages are left out"):
        attempt(chat, "x" * 35)
    assert len(chat.messages) == 4
    assert chat.reply("so", **GREEDY) == answer(saved.twin, chat.messages[:-1], 6)
    assert "a" * 30 in bytes(token for token in chat.latest.tokens if token < 256).decode()


def test_each_alternative_is_the_reply_that_it_would_get_alone(saved, device):
    chat, messages = nearly_full(saved, device), ["x" * 35, "so"]
    wanted = [
        answer(saved.twin, chat.messages[first:] + turns(x), 6) for first, x in zip((4, 0), messages, strict=True)
    ]
    with pytest.warns(UserWarning, match="left out") as caught:
        assert chat.alternatives(messages, **GREEDY) == wanted
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(TypeError, match="takes a list of messages"):
        chat.alternatives("so")


@pytest.mark.parametrize("length", [300, 2**24])
def test_a_message_past_the_context_is_refused_and_costs_nothing(saved, model, length):
    chat = model.chat()
    first = chat.reply("one", **GREEDY)
    with pytest.raises(ValueError, match="no room for a reply in the context of 256"):
        chat.reply("x" * length, **GREEDY)
    assert chat.reply("two", **GREEDY) == answer(saved.twin, turns("one", first, "two"), 6)
    assert chat.latest.prefilled == 8


@pytest.mark.parametrize("closed", [True, False])
def test_a_reply_that_is_broken_off_stays_as_far_as_it_came(saved, model, closed):
    chat = model.chat()
    pieces = chat.stream("one", **GREEDY)
    start = next(pieces) + next(pieces)
    if closed:
        pieces.close()
    wanted = answer(saved.twin, turns("one", start, "two"), 6)
    assert chat.reply("two", **GREEDY) == wanted
    assert list(pieces) == []
    assert chat.messages == turns("one", start, "two", wanted)


@contextlib.contextmanager
def interrupted(after):
    """Ctrl-C, as one more of the package's functions starts. Yields a list with an entry for each that did."""
    calls, home, tracing = [], str(Path(llm.__file__).parent), sys.gettrace()

    def trace(frame, *_):
        if frame.f_code.co_filename.startswith(home) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls.append(frame.f_code.co_name)
            if len(calls) == after:
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(tracing)


def test_an_interrupt_at_any_point_leaves_a_chat_that_goes_on_rightly(saved, model):
    def begun():
        chat = model.chat()
        chat.messages += turns("zero", "nil")
        chat.reply("one", temperature=0, max_new_tokens=4)
        return chat

    chat, lengths = begun(), set()
    with interrupted(None) as calls:
        whole = chat.reply("two", temperature=0, max_new_tokens=4)
    places = range(len(calls))
    for place in sorted({*map(calls.index, calls), *random.Random(0).sample(places, 6), *places[-6:]}):
        chat = begun()
        with pytest.raises(KeyboardInterrupt), interrupted(place + 1):
            chat.reply("two", temperature=0, max_new_tokens=4)
        kept = [message["content"] for message in chat.messages[4:]]
        assert kept in [[], *(["two", whole[:length]] for length in range(5))], calls[place]
        wanted = answer(saved.twin, chat.messages + turns("three"), 3)
        assert chat.reply("three", temperature=0, max_new_tokens=3) == wanted, calls[place]
        lengths.add(len("".join(kept)))
    assert len(lengths) >= 3


def test_a_turn_ends_at_the_templates_own_mark_though_no_config_lists_it(tmp_path, device):
    saved = talkers.save(tmp_path, says=[*b"abcde", checkpoints.END_OF_TURN])
    chat = talkers.load(saved.folder, device).chat()
    prompt = checkpoints.byte_tokenizer().apply_chat_template(turns("Hi"), add_generation_prompt=True).input_ids
    tokens = checkpoints.greedy(saved.twin, prompt, 40)
    wanted = tokens[: tokens.index(checkpoints.END_OF_TURN)]
    assert chat.reply("Hi", temperature=0, max_new_tokens=40) == bytes(wanted).decode()
    assert chat.latest.tokens == [*prompt, *wanted, checkpoints.END_OF_TURN]


def test_with_no_template_the_turns_are_a_transcript(saved, model):
    model.tokenizer.chat_template = None
    with pytest.warns(UserWarning, match="no chat template") as caught:
        chat = model.chat("Be brief.")
    assert caught[0].filename == __file__
    assert chat.reply("Hi", **GREEDY) == talkers.continuation(saved.twin, "Be brief.\nUser: Hi\nAssistant:", 6)


def test_a_template_may_be_given(saved, model):
    chat = model.chat(template="<s>{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert chat.reply("Hi", **GREEDY) == talkers.continuation(saved.twin, "[Hi]", 6)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "the chat template refuses"),
        ("chatml", "leaves out the user's message"),
        ("{{ raise_exception('Roles must alternate') }}", "has a system message: Roles must alternate"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_at_once(model, template, message):
    with pytest.raises(ValueError, match=message):
        model.chat("Be brief.", template=template)


def test_messages_of_the_wrong_form_are_named(model):
    chat = model.chat()
    with pytest.raises(TypeError, match="a message must be a string, not list"):
        chat.reply(turns("Hi"))
    chat.messages.append("Hi")
    with pytest.raises(ValueError, match=r"messages\[0\] must be like"):
        chat.reply("Hi")
