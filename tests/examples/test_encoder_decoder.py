"""The example's searches, on a table of logits whose best texts can be found by trying them all."""

import itertools

import numpy as np
import pytest

from examples.encoder_decoder import beam_search, greedy

END, WORDS, SIZE = 0, 4, 2000  # The other tokens are too unlikely ever to be chosen.
TABLE = np.full((3, WORDS, SIZE), -50, np.float32)
TABLE[..., :WORDS] = np.random.default_rng(3).standard_normal((3, WORDS, WORDS))
TABLE[1, 1, 2] = TABLE[1, 2, END] = 5  # One source ends early.
FIRST = {"input_ids": np.ones((3, 1), int)}


class Chain:
    """Stands for a session. A row's logits depend on its source and its last token."""

    def reset(self):
        self.sources = np.arange(3)

    def reorder(self, rows):
        self.sources = self.sources[np.asarray(rows)]

    def __call__(self, inputs):
        return {"logits": TABLE[self.sources, inputs["input_ids"][:, -1] % WORDS][:, None]}


def test_greedy_rows_end_on_their_own():
    expected = []
    for table in TABLE:
        tokens = itertools.accumulate(range(5), lambda x, _, t=table: t[x].argmax(), initial=1)
        expected.append(list(itertools.takewhile(lambda x: x != END, tokens))[1:])
    assert len(set(map(len, expected))) > 1
    assert greedy(Chain(), FIRST, END, 5) == expected


@pytest.mark.parametrize("source", range(3))
def test_enough_beams_find_the_best_text(source):
    logs = TABLE[source] - np.log(np.exp(TABLE[source]).sum(1, keepdims=True))
    texts = [(END,), *itertools.product(range(1, WORDS), range(WORDS))]
    best = max(texts, key=lambda x: np.mean([logs[pair] for pair in itertools.pairwise((1, *x))]))
    assert beam_search(Chain(), FIRST, END, 2, 4)[source] == [x for x in best if x != END]
