import json
import re

import pytest

from tests.llm.generation import checkpoints, talkers
from warpwave.cli.main import main

TEXTS = ["The first café.\nIts second line.", "Another document, a little longer than the first one."]
TOKENS = [[checkpoints.BOS, *text.encode()] for text in TEXTS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("model"), "llama", "gptq")


@pytest.fixture
def perplexity(saved, device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_bytes((TEXTS[0] + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    (tmp_path / "other.jsonl").write_text('{"body": "text"}')
    (tmp_path / "empty.txt").touch()
    return lambda line: (
        main(["perplexity", str(saved.folder), *line.split(), *talkers.flags(device)]),
        *capsys.readouterr(),
    )


@pytest.mark.parametrize(
    ("line", "documents", "window", "stride"),
    [
        ("data.txt", TOKENS[:1], 256, 256),
        ("data.jsonl", TOKENS, 256, 256),
        ("data.jsonl --window 16 --stride 8", TOKENS, 16, 8),
        ("data.jsonl --max-tokens 40", [TOKENS[0], TOKENS[1][: 40 - len(TOKENS[0])]], 256, 256),
        ("data.jsonl --max-tokens 10", [TOKENS[0][:10]], 256, 256),
    ],
)
def test_the_score_is_transformers(saved, perplexity, line, documents, window, stride):
    status, out, err = perplexity(line)
    score, count = re.fullmatch(r"perplexity ([\d.]+) over (\d+) tokens\n", out).groups()
    assert (status, err) == (0, "")
    assert (float(score), int(count)) == pytest.approx(
        talkers.perplexity(saved.twin, documents, window, stride), rel=1e-4
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.txt", "absent.txt: No such file"),
        ("empty.txt", "empty.txt is empty"),
        ("other.jsonl", 'line 1: the record has no "text" field'),
        ("data.txt --max-tokens 1", "--max-tokens is 1"),
        ("data.txt --window 300", "window is 300"),
        ("data.txt --stride 0", "stride is 0"),
    ],
)
def test_bad_input_is_one_line(perplexity, line, message):
    status, out, err = perplexity(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
