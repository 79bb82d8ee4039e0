import pytest
import torch

from warpwave.llm.packing import IGNORED, count_tokens, hold_out, pack, passes


def numbered(*lengths):
    """Documents in which no token repeats, counting from 1."""
    return list(torch.arange(1, sum(lengths) + 1).split(lengths))


def test_positions_restart_and_nothing_is_predicted_across_a_boundary():
    packed, x = pack(numbered(3, 4, 3), length=4), IGNORED
    assert packed.input_ids.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert packed.position_ids.tolist() == [[0, 1, 2, 0], [0, 1, 2, 0], [0, 1, 0, 1]]
    assert packed.labels.tolist() == [[x, 2, 3, x], [x, 6, 7, x], [x, 10, x, x]]
    assert (packed.tokens, packed.targets) == (8, 5)


def test_a_row_with_nothing_to_predict_is_left_out():
    assert pack(numbered(5), length=4).input_ids.tolist() == [[1, 2, 3, 4]]


def test_little_data_makes_one_short_row():
    assert pack(numbered(2, 3), length=1024).input_ids.shape == (1, 5)


@pytest.mark.parametrize("lengths", [(16,), (1000,), (2,) * 8, (9, 9), (5, 5, 6), (500, 3, 500), (7, 30, 12) * 20])
def test_every_token_is_either_trained_on_or_held_out(lengths):
    training, held_out = hold_out(numbered(*lengths), most=10_000)
    assert torch.cat(training + held_out).sort().values.tolist() == list(range(1, sum(lengths) + 1))
    assert min(map(len, training + held_out)) >= 2
    assert 0.04 * sum(lengths) < count_tokens(held_out) <= max(8, sum(lengths) // 10)


def test_whole_documents_are_held_out_where_they_fit():
    training, held_out = hold_out(numbered(*[10] * 100), most=45)
    assert {len(document) for document in training + held_out} == {10}
    assert len(held_out) == 4


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match="too little data: 15 tokens"):
        hold_out(numbered(15), most=100)


def test_each_pass_has_all_the_data_in_an_order_set_by_the_seed():
    def two_passes(seed):
        stream = passes(numbered(*[6] * 20), length=8, rows=2, seed=seed)
        return [torch.cat([batch.input_ids for batch in next(stream)]).flatten().tolist() for _ in range(2)]

    first, second = two_passes(0)
    assert sorted(first) == sorted(second) == list(range(1, 121))
    assert first != second
    assert two_passes(0) == [first, second] != two_passes(1)
