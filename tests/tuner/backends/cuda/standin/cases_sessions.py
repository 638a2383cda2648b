"""Sessions whose rows change, on the GPU. `test_runtime.py` runs these against the stand-in."""

import numpy as np

import tuner
from tests.tuner.backends.cuda.standin.cases_calls import context as context
from tests.tuner.graph import decoders, test_phases, test_session_rows


def test_beams_follow_their_rows():
    run = tuner.compile(tuner.load_onnx(decoders.merged_decoder()), "cuda")
    test_phases.assert_follows(run.session(), decoders.merged_decoder())


def test_rows_of_different_lengths_are_appended_to():
    rows, ids = test_session_rows, np.array([[5, 6, 7, 8], [9, 0, 0, 0], [3, 4, 0, 0]])
    session = tuner.compile(tuner.load_onnx(rows.model_of(rows.COUNTED)), "cuda").session()
    rows.assert_keeps_count(session, rows.COUNTED, ids)
