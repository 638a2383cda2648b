"""Sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest

import tuner
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx.networks import agreeing, floats, save
from tuner.planning.errors import error_of


def test_a_sequence_of_known_shapes_needs_no_controls(tmp_path):
    text = """net (float[n, 6] x) => (y, z) {
        parts = SplitToSequence <axis = 1> (x, sizes)
        last = SequenceAt (parts, back)
        fewer = SequenceErase (parts, back)
        more = SequenceInsert (fewer, last, zero)
        y = ConcatFromSequence <axis = 1> (more)
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        z = ConcatFromSequence <axis = -1, new_axis = 1> (columns)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"sizes": [1, 3, 2], "back": -1, "zero": 0})
    check = agreeing(path)
    check(x=floats(3, 6))
    assert not check.run.model.wiring.routine


@pytest.mark.slow
def test_a_loop_reads_and_stacks_tensors_of_one_known_shape(tmp_path):
    text = """net (float[4, n] x, int64[k] sizes) => (y, seq(float) parts) {
        columns = SplitToSequence <axis = 1, keepdims = 0> (x, one)
        turns = SequenceLength (columns)
        none = SequenceEmpty ()
        all = Loop (turns, , none) <body = each (int64 i, bool on, seq(float[4]) a)
                => (bool go, seq(float[4]) b) {
            go = Identity (on)
            column = SequenceAt (columns, i)
            shares = Softmax (column)
            b = SequenceInsert (a, shares)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        parts = SplitToSequence (y, sizes)
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"one": 1}))
    check(x=floats(4, 5), sizes=np.array([2, 0, 3]))
    assert repr(check.run.model.outputs["y"]) == "f32[n,4]"
    for sizes, words in (([2, 2], "parts whose sum"), ([6, -1], "has a negative size")):
        with pytest.raises(ArgumentError, match=words):
            check.run({"x": floats(4, 5), "sizes": np.array(sizes)})


@pytest.mark.slow
def test_sequences_come_and_go_as_lists(tmp_path):
    text = """net (seq(float[2, m]) given, int64 place) => (seq(float) rest, y, joined) {
        rest = SequenceErase (given, place)
        y = SequenceAt (given, place)
        joined = ConcatFromSequence <axis = 1> (given)
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text))
    given = [floats(2, width) + width for width in (3, 0, 1, 4)]
    for place in (0, 2, -1):
        check(given=given, place=np.array(place))
    check.run.save(tmp_path / "m.tunebook")
    run = tuner.load(tmp_path / "m.tunebook")
    assert run({"given": given[:1], "place": np.array(0)})["rest"] == []
    for items, words in (
        (given[:2], "to be in a sequence of given_length"),
        (given[0], "is a sequence: give a list"),
        ([floats(2)], "item 0 of input 'given' must have dtype float32 and 2 axes"),
        ([*given, floats(1, 4)], "the tensors that 'joined' joins differ in shape"),
    ):
        with pytest.raises(ArgumentError, match=words):
            run({"given": items, "place": np.array(2)})


def test_a_loop_fills_a_sequence_if_an_optional_is_there(tmp_path):
    text = """net (optional(float[n]) given) => (seq(float) all) {
        none = SequenceEmpty ()
        is_there = OptionalHasElement (given)
        all = If (is_there) <then_branch = there () => (seq(float) filled) {
            x = OptionalGetElement (given)
            turns = Size (x)
            filled = Loop (turns, , none) <body = each (int64 i, bool on, seq(float[k]) a)
                    => (bool go, seq(float[k]) b) {
                go = Identity (on)
                end = Unsqueeze (i, first)
                start = Slice (x, first, end)
                b = SequenceInsert (a, start)
            }>
        }, else_branch = absent () => (seq(float) empty) { empty = Identity (none) }>
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"first": [0]}))
    check(given=floats(4))
    assert check.run({"given": None}) == check.run({}) == {"all": []}


def test_a_plans_error_covers_sequences():
    want = {"y": [np.ones(2), np.ones(3)]}
    assert error_of(want, {"y": [np.ones(2), np.full(3, 1.5)]}) == pytest.approx(0.5)
    assert error_of(want, {"y": [np.ones(2)]}) == np.inf
