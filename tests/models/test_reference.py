import numpy as np
import pytest

from golden.write_golden import CASES, GOLDEN, tokens_and_rows, write_case
from npu_assets.models.reference import compute_float_logits, generate_greedily
from support.toys import write_toy


@pytest.mark.parametrize("case", CASES)
def test_float_model_agrees_with_transformers(case, tmp_path):
    tokens, rows = tokens_and_rows(case)
    [logits] = compute_float_logits(write_case(tmp_path, case), [tokens], [rows], len(tokens))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, np.load(GOLDEN)[case], atol=5e-4)


def test_greedy_follows_the_uncached_model_and_stops(tmp_path):
    toy, prompts = write_toy(tmp_path), [[9, 50, 70], [200] * 13]
    answers = generate_greedily(toy, prompts, 6, [], 16)
    assert [len(answer) for answer in answers] == [6, 3]
    for prompt, answer in zip(prompts, answers, strict=True):
        [logits] = compute_float_logits(toy, [prompt + answer], [range(-len(answer) - 1, -1)], 16)
        assert logits.argmax(axis=1).tolist() == answer
    stop = answers[0][3]
    assert generate_greedily(toy, prompts[:1], 6, [stop], 16) == [
        answers[0][: answers[0].index(stop)]
    ]
