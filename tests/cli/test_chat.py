import signal
import sys

import pytest

from tests.cli.talking import feed, start
from tests.llm.generation import talkers
from tests.llm.generation.talkers import answer, turns
from warpwave.cli.main import main

SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture
def chat(saved, device, capsys, monkeypatch):
    """Returns the exit status, and the lines of stdout and of stderr."""

    def chat(typed, *arguments, terminal=False):
        feed(monkeypatch, typed, terminal)
        usual = ["--temperature", "0", "--max-new-tokens", "5", "--context", "64", *talkers.flags(device)]
        status = main(["chat", str(saved.folder), *usual, *arguments])
        return status, *(text.splitlines() for text in capsys.readouterr())

    return chat


def replies(twin, *messages, opening=()):
    said = []
    for message in messages:
        said += [message, answer(twin, [*opening, *turns(*said, message)], 5)]
    return said[1::2]


@pytest.mark.parametrize(
    "typed", [b"one\ntwo", b"\none\n \ntwo\n/exit\nnever\n", b"\xef\xbb\xbfone\r\ntwo\r\n/exit \r\n", b"one\ntwo\\\n"]
)
def test_piped_lines_are_turns_until_the_end_or_exit(saved, chat, typed):
    assert chat(typed) == (0, replies(saved.twin, "one", "two"), [])


def test_a_backslash_joins_lines(saved, chat):
    assert chat(b"one\\\ntwo\n") == (0, replies(saved.twin, "one\ntwo"), [])


def test_clear_keeps_the_system_message(saved, chat):
    first, second = replies(saved.twin, "one", "one", opening=SYSTEM)
    assert first != second
    assert chat(b"one\none\n/clear\none\n", "--system", "Be brief.") == (0, [first, second, first], [])


def test_a_bad_message_is_an_error_line_and_the_chat_goes_on(saved, chat):
    status, out, err = chat(b"one\n" + b"x" * 99 + b"\ncaf\xe9\ntwo\n")
    assert (status, out, len(err)) == (0, replies(saved.twin, "one", "two"), 2)
    assert err[0].startswith("warpwave chat: error: the prompt has 103 tokens, which leaves no room")
    assert err[1].startswith("warpwave chat: error: the text is not valid Unicode")


def test_each_reply_that_is_cut_off_says_so(chat):
    _, out, err = chat((b"x" * 58 + b"\n/clear\n") * 2)
    assert [len(reply) for reply in out] == [2, 2]
    assert [line.partition(",")[0] for line in err] == [
        "warpwave chat: warning: the reply was cut off after 2 tokens"
    ] * 2


def test_a_template_is_text_or_a_file(saved, chat, tmp_path):
    template, file = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}", tmp_path / "mine.jinja"
    file.write_text(template + "\r\n", encoding="utf-8-sig")
    for given in (template, str(file)):
        assert chat(b"one\n", "--template", given) == (0, [talkers.continuation(saved.twin, "[one]", 5)], [])
    status, out, (line,) = chat(b"one\n", "--template", "{% for %}")
    assert (status, out) == (1, [])
    assert "the chat template refuses" in line


@pytest.mark.parametrize("terminal", [True, False])
def test_ctrl_c_between_replies_drops_what_was_typed_or_ends_a_piped_chat(saved, chat, monkeypatch, terminal):
    def typing():
        if (line := lines.pop(0)) is None:
            raise KeyboardInterrupt
        return line

    lines = ["one", "dropped\\", None, "two", "/exit"]
    monkeypatch.setitem(sys.modules, "readline", None)  # It would take over the real terminal.
    monkeypatch.setattr("builtins.input", typing)
    wanted = replies(saved.twin, "one", "two")
    assert chat(b"", terminal=terminal)[:2] == ((0, wanted) if terminal else (130, wanted[:1]))


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(saved, device):
    def interrupted(message):
        process.stdin.write(message + b"\n")
        process.stdin.flush()
        beginning = process.stdout.read(8)
        process.send_signal(signal.SIGINT)
        return (beginning + process.stdout.readline()).decode().removesuffix("\n")

    arguments = ["chat", saved.folder, "--temperature", "0", "--max-new-tokens", "4000", *talkers.flags(device)]
    with start("sys.exit(main())", arguments, device) as process:
        first, second = interrupted(b"one"), interrupted(b"two")
        assert process.communicate(b"/exit\n") == (b"", b"")
    assert process.returncode == 0
    assert 8 <= len(first) < 4000
    whole = answer(saved.twin, turns("one"), len(first) + 1)
    assert first == whole[:-1]
    # The signal may fall after a piece is kept and before it is printed.
    assert second[:8] in [answer(saved.twin, turns("one", kept, "two"), 8) for kept in (first, whole)]
    assert second[:8] != answer(saved.twin, turns("two"), 8)
