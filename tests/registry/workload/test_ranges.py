"""Index arithmetic, bounds, simplification and proofs, against Python's own integers."""

import itertools
import operator
import random

import pytest

from registry.errors import WorkloadError
from registry.workload.scalar import index
from registry.workload.scalar.index import Var, as_index
from registry.workload.scalar.prove import Either, proves
from registry.workload.scalar.ranges import bounds, lowest, simplify

N = index.dim("n")


def random_index(rng, variables, depth):
    """An Index, and a function that computes the same from plain integers."""
    if depth == 0:
        if rng.random() < 0.25:
            number = rng.randint(-9, 9)
            return as_index(number), lambda point: number
        var = rng.choice(variables)
        return var.index, lambda point: point[var]
    a, f = random_index(rng, variables, depth - 1)
    b, g = random_index(rng, variables, rng.randrange(depth))
    kind = rng.choice(["affine"] * 4 + ["divide"] * 4 + ["rejoin", "mul", "min", "max", "by"])
    c = rng.choice([1, 2, 3, 4, 6, 8])
    divide = rng.choice([operator.floordiv, operator.mod])
    if kind == "affine":
        scale = rng.choice([c, c, -c])
        return a * scale + b, lambda p: f(p) * scale + g(p)
    if kind == "divide":
        return divide(a, c), lambda p: divide(f(p), c)
    if kind == "by":
        return divide(a, index.maximum(b, 1)), lambda p: divide(f(p), max(g(p), 1))
    if kind == "rejoin":
        return a // c * c + a % c + b, lambda p: f(p) + g(p)
    if kind == "mul":
        return a * b, lambda p: f(p) * g(p)
    if kind == "min":
        return index.minimum(a, b), lambda p: min(f(p), g(p))
    return index.maximum(a, b), lambda p: max(f(p), g(p))


def random_domain(rng):
    """Some variables, and all their points; with a dimension, those of its first few sizes."""
    i, j = (Var(name, rng.choice([1, 2, 3, 4, 7])) for name in "ij")
    pairs = [{i: a, j: b} for a, b in itertools.product(range(i.extent), range(j.extent))]
    if rng.random() < 0.7:
        return [i, j], pairs
    k = Var("k", N.index // (stride := rng.choice([1, 2, 4])) + 1)
    sized = [{N: n, k: c} for n in range(6) for c in range(n // stride + 1)]
    return [i, j, k, N], [p | q for p in pairs for q in sized]


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_simplified_forms_agree_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(150):
        variables, points = random_domain(rng)
        built, function = random_index(rng, variables, rng.randint(1, 4))
        simple, (low, high) = simplify(built), bounds(built)
        for point in rng.sample(points, min(len(points), 12)):
            value = function(point)
            assert built.substitute(point) == as_index(value), built
            assert simple.substitute(point) == as_index(value), (built, simple)
            assert low <= lowest(built) <= value <= high, built


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_strided_axis_is_known_to_stay_inside_the_one_that_it_reads(stride):
    read = (N.index // 2) // 2 + 1
    y = Var("y", (read - 1) // stride + 1)
    assert lowest(simplify(read - 1 - y.index * stride)) == 0
    assert lowest(simplify(read - 1 - y.index * (stride + 1))) < 0


@pytest.mark.parametrize("seed", range(3))
def test_what_is_proved_is_true_and_most_that_is_true_is_proved(seed):
    rng = random.Random(seed)
    proved = 0
    for _ in range(60):
        variables, points = random_domain(rng)
        (goal, value), (a, f), (b, g) = (random_index(rng, variables, d) for d in (2, 1, 1))
        either = rng.random() < 0.5
        facts = [Either((a,), (b,))] if either else [a, b]
        values = [value(p) for p in points if (any if either else all)((f(p) >= 0, g(p) >= 0))]
        if values:
            assert not proves(goal - min(values) - 1, facts), (goal, a, b)
            proved += proves(goal - min(values), facts)
    assert proved >= 25


def test_simplify_undoes_split_and_fuse():
    outer, inner, fused = Var("o", 5), Var("i", 8), Var("f", 40).index
    flat = outer.index * 8 + inner.index
    assert simplify(flat // 8) == outer.index
    assert simplify(flat % 8) == inner.index
    assert simplify(flat // 16) == outer.index // 2
    assert simplify(fused // 8 * 8 + fused % 8) == fused


def test_terms_are_collected_without_looking_at_ranges():
    i, unit = Var("i", 4).index, Var("u", 1).index
    assert i * 3 + 2 - i - i * 2 == as_index(2)
    assert (i + unit).vars == i.vars | unit.vars
    assert (i + 1) * N.index == N.index * i + N.index
    assert (i * 4 + unit).stride(i.var) == 4
    assert (i // 2).stride(i.var) is None
    assert str(3 - i * 2) == "-i * 2 + 3"


def test_division_by_zero_is_an_error():
    with pytest.raises(WorkloadError, match="divided by zero"):
        Var("i", 4).index // 0
