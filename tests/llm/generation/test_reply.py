"""Text as it is streamed: whole characters, the right spaces, and nothing of a stop string."""

import random

import pytest
import torch

from tests.llm.generation import checkpoints, talkers
from warpwave.llm.reply import Reply
from warpwave.llm.vocabulary import Vocabulary

GREEDY = {"temperature": 0, "max_new_tokens": 12}


@pytest.fixture(scope="module", params=[checkpoints.byte_tokenizer, talkers.merged_bytes, talkers.byte_fallback])
def vocabulary(request):
    return Vocabulary(request.param())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("model"))


def streamed(vocabulary, prompt, tokens, stops=()):
    reply, pieces = Reply(vocabulary.decode, prompt, stops), []
    for token in tokens:
        pieces.append(reply.add(token))
        if reply.stopped:
            break
    return [*pieces, reply.finish()]


def phrase(choose):
    return "".join(choose.choice(["", " "]) + choose.choice(talkers.WORDS) for _ in range(choose.randint(1, 8)))


def split(vocabulary, choose):
    """A prompt that ends between characters, the tokens that follow it, and their text."""
    tokens = vocabulary.encode(f"the{phrase(choose)}{phrase(choose)}")
    places = [n for n in range(1, len(tokens)) if "\ufffd" not in vocabulary.decode(tokens[:n])]
    place = choose.choice(places)
    return tokens[:place], tokens[place:], vocabulary.decode(tokens)[len(vocabulary.decode(tokens[:place])) :]


def test_the_pieces_are_whole_characters_that_add_up_to_the_text(vocabulary):
    choose = random.Random(0)
    for _ in range(150):
        prompt, tokens, text = split(vocabulary, choose)
        assert "".join(streamed(vocabulary, prompt, tokens)) == text
        cut = "".join(streamed(vocabulary, prompt, tokens[: choose.randrange(len(tokens))]))
        assert text.startswith(cut)


def test_the_text_ends_before_a_stop_string_however_tokens_divide_it(vocabulary):
    choose = random.Random(1)
    for _ in range(150):
        prompt, tokens, text = split(vocabulary, choose)
        start = choose.randrange(len(text))
        stop = text[start : start + choose.randint(1, 6)]
        assert "".join(streamed(vocabulary, prompt, tokens, ["absent", stop])) == text.partition(stop)[0]
        assert "".join(streamed(vocabulary, prompt, tokens, [text[start:] + "!"])) == text


def test_nothing_is_held_back_that_is_certain():
    pieces = streamed(Vocabulary(checkpoints.byte_tokenizer()), [97], "x€ENoEND!".encode(), ["END"])
    assert pieces == ["x", "", "", "€", "", "", "ENo", "", "", "", ""]


@pytest.mark.parametrize(
    ("prompt", "text"), [("the", " cat"), ("the\n", " cat"), ("😀", " cat"), ("a\ufffd", " cat"), ("", "cat")]
)
def test_a_word_keeps_its_space_unless_it_starts_the_text(prompt, text):
    vocabulary = Vocabulary(talkers.byte_fallback())
    assert "".join(streamed(vocabulary, vocabulary.encode(prompt), vocabulary.encode("cat", opened=False))) == text


def test_special_tokens_unknown_ids_and_bad_bytes_cost_no_text_around_them(vocabulary):
    tokenizer, choose = vocabulary.tokenizer, random.Random(2)
    words = [vocabulary.encode(word, opened=False) for word in (" the", " cat")]
    for _ in range(100):
        noise = choose.choices(
            [tokenizer.eos_token_id, 100_000, *range(len(tokenizer))], [30, 30] + [1] * len(tokenizer), k=4
        )
        text = "".join(streamed(vocabulary, words[1], [*words[0], *noise, *words[1]]))
        assert text.replace("  ", " ").startswith(" the") and text.endswith(" cat")
        assert "</s>" not in text


def test_a_stream_is_the_generated_text(tmp_path, device):
    saved = talkers.save(tmp_path, says="aéñü€ ".encode())
    model, seen = talkers.load(saved.folder, device), ""
    for seed in range(4):
        settings = {"max_new_tokens": 24, "temperature": 1.0, "top_k": 3, "seed": seed}
        text = model.generate("né", **settings)
        tokens = model.generate(model.tokenizer("né").input_ids, **settings)
        assert "".join(model.stream("né", **settings)) == text == model.vocabulary.decode(tokens).rstrip("\ufffd")
        seen += text
    assert {len(char.encode()) for char in seen.replace("\ufffd", "")} >= {1, 2, 3}


def test_a_stop_string_ends_each_reply_of_a_batch_at_its_own_place(saved, device):
    model, prompts = talkers.load(saved.folder, device), ["one", "and two", "3"]
    texts = [talkers.continuation(saved.twin, prompt, 12) for prompt in prompts]
    stop = texts[0][4:7]
    assert model.generate(prompts, **GREEDY) == texts
    assert model.generate(prompts, stop=stop, **GREEDY) == [text.partition(stop)[0] for text in texts]
    assert "".join(model.stream("one", stop=[stop], **GREEDY)) == texts[0].partition(stop)[0]


def test_a_stop_token_is_among_the_ids_and_not_in_the_text(saved, device):
    model, text = talkers.load(saved.folder, device), talkers.continuation(saved.twin, "one", 12)
    before, ids = text.partition(text[5])[0], torch.tensor([checkpoints.BOS, *b"one"])
    assert model.generate("one", stop_tokens=ord(text[5]), **GREEDY) == before
    for prompt in (ids, ids.numpy(), list(ids), list(ids.numpy())):
        assert bytes(model.generate(prompt, stop_tokens=[ord(text[5])], **GREEDY)).decode() == before + text[5]


def test_text_where_ids_belong_and_a_batch_for_a_stream_point_to_generate(saved):
    model = talkers.load(saved.folder, "cpu")
    with pytest.raises(TypeError, match=r"call model\.generate"):
        model("one")
    with pytest.raises(ValueError, match="one prompt, not 2; generate takes a list"):
        model.stream(["one", "two"])


def test_the_end_of_the_context_cuts_a_reply_off_with_a_warning(saved, device):
    with pytest.warns(UserWarning, match="cut off after 4 tokens, at the end of the context of 8"):
        text = talkers.load(saved.folder, device, context=8).generate("one", **GREEDY)
    assert text == talkers.continuation(saved.twin, "one", 4)


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "message"),
    [
        ("x" * 255, {}, ValueError, "256 tokens, which leaves no room .* rope scaling"),
        ("x" * 2**25, {}, ValueError, "33554432 characters, which leaves no room"),
        ("caf\udce9", {}, ValueError, "not valid Unicode at character 3"),
        ([5, 272], {}, ValueError, "token 272, and the model's vocabulary has 272"),
        ([1.5], {}, TypeError, "a token must be a whole number"),
        (b"bytes", {}, TypeError, "a string or a list of token ids, not bytes"),
        ("x", {"stop": ""}, ValueError, "stop is ''"),
        ("x", {"stop": 2}, ValueError, "stop is 2"),
        ("x", {"stop_tokens": "</s>"}, TypeError, "a stop token must be a whole number, not '</s>'"),
        ("x", {"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ("x", {"num_beams": 2}, TypeError, "no setting 'num_beams'; Transformers"),
        ("x", {"do_sample": False}, TypeError, "no setting 'do_sample'; temperature=0 is greedy"),
        ([{"role": "user", "content": "x"}], {}, TypeError, "not dict; for a conversation, use model.chat"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_is_refused_before_a_stream_starts(saved, prompt, settings, error, message):
    model = talkers.load(saved.folder, "cpu")
    for method in (model.generate, model.stream):
        with pytest.raises(error, match=message):
            method(prompt, **settings)
