"""Expression nodes and element types."""

import itertools
import math

import numpy as np

from registry.workload import te
from registry.workload.scalar import expr
from registry.workload.scalar.dtypes import DTYPES, limits, promote
from registry.workload.scalar.expr import const, load, op
from registry.workload.scalar.index import Var, as_index


def test_promotion_and_limits_are_numpys():
    for a, b in itertools.product(DTYPES.keys() - {"bfloat16"}, repeat=2):
        assert promote(a, b) == np.result_type(a, b).name
    mixed = {"uint8": "bfloat16", "int16": "float32", "float16": "float32", "int32": "float64"}
    for other, both in mixed.items():
        assert promote("bfloat16", other) == promote(other, "bfloat16") == both
    for dtype in ("int8", "uint8", "int16", "int32", "int64"):
        assert limits(dtype) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


def test_literals_hold_what_their_type_holds():
    assert const(0.1, "float32").value == float(np.float32(0.1))
    assert const(1e39, "float32").value == math.inf
    assert const(200, "int8").value == -56
    assert op("cast", as_index(-1), dtype="uint8") is const(255, "uint8")


def test_nodes_are_interned():
    a, i = te.placeholder((4,)), Var("i", 4).index
    assert op("exp", load(a, (i + 1,))) is op("exp", load(a, (1 + i,)))
    assert const(math.nan, "float32") is const(math.nan, "float32")
    assert const(0.0, "float32") is not const(-0.0, "float32")


def test_substitution_folds_a_guard_and_drops_its_other_branch():
    a, i = te.placeholder((4,)), Var("i", 5)
    zero = const(0, "float32")
    guarded = op("where", op("lt", i.index, as_index(4)), load(a, (i.index,)), zero)
    assert expr.substitute(guarded, {i: 4}) is zero
    assert expr.substitute(guarded, {i: 2}) is load(a, (as_index(2),))
