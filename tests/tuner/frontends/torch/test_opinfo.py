"""PyTorch's own samples for its operators, compiled and against eager.

Values, types, shared memory and errors must agree. Dynamo is left out, since it takes longer than
all the rest, and several samples share one graph.
"""

import functools
import itertools
import random
import re
import warnings

import pytest

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
from torch._functorch.aot_autograd import aot_function  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

from tuner.frontends.torch.bound import BoundGraph, Captured  # noqa: E402
from tuner.frontends.torch.importer import decompositions  # noqa: E402
from tuner.frontends.torch.stored import Facts  # noqa: E402
from tuner.graph.wishes import Wishes  # noqa: E402

SLICES = 16
QUICK = ("index_select", "var", "nn.functional.avg_pool2d", "remainder", "cat", "argmax")
SAMPLES = 4  # Of one operator, for each variant
# The type of the operands, and what is done to them.
VARIANTS = {
    "plain": torch.float32,
    "gaps": torch.float32,
    "extremes": torch.float32,
    "empty": torch.float32,
    "negative": torch.float32,
    "int64": torch.int64,
    "uint8": torch.uint8,
    "bool": torch.bool,
    "bfloat16": torch.bfloat16,
}
# What these give is left open, or is drawn by chance. PyTorch takes the last two apart, in a way
# that differs from eager, before any back end sees them.
OPEN = re.compile(
    r"empty|dropout|rand|bernoulli|multinomial|normal$|uniform|^exponential|geometric|cauchy|rrelu"
    r"|fractional|lowrank|multi_head|^resize|^sparse|multi_margin|multilabel_margin"
)
# Operators whose samples of some variant show nothing about us.
UNFAIR = {
    # C leaves such casts undefined. LAPACK may fail or crash. Eager's attention makes 0 of them.
    "extremes": re.compile(r"^(byte|char|short|int|long)$|^linalg|norm.nuc|lu_unpack|attention"),
    "negative": re.compile(r"_unsafe"),  # The caller promises indices in range.
    "empty": re.compile(r"pixel_unshuffle|lu_unpack"),  # Eager keeps the shape, or crashes.
    "uint8": re.compile(r"bicubic|bilinear"),  # Eager rounds each axis in fixed point.
    "bfloat16": re.compile(r"grid_sampler"),  # Eager rounds the coordinates.
}
INDEXED = re.compile(r"index|gather|scatter|take|put|getitem|embedding$|nll|margin|entropy|unpool")
TIED = ("extremes", "int64", "uint8", "bool", "bfloat16")  # Equal elements may come in any order.
TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.005}


class UntraceableError(Exception):
    """PyTorch made no graph, so no back end would have been asked."""


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not op.has_nondeterministic_output and not OPEN.search(op.name)]


def samples_of(op, variant, rng):
    torch.manual_seed(rng.getrandbits(32))
    found = list(itertools.islice(op.sample_inputs("cpu", VARIANTS[variant]), 200))
    found = [sample for sample in found if not sample.kwargs.get("dropout_p")]
    for sample in rng.sample(found, min(len(found), SAMPLES)):
        sample = sample.noncontiguous() if variant == "gaps" else sample
        if variant == "negative":
            yield pytree.tree_map_only(
                torch.Tensor, negative, ((sample.input, *sample.args), sample.kwargs)
            )
            continue
        first = pytree.tree_map_only(torch.Tensor, lambda x: varied(x, variant, rng), sample.input)
        yield (first, *sample.args), sample.kwargs


def negative(x):
    return x if x.dtype != torch.int64 else x.masked_fill(x == x.max(), -1) if x.numel() else x


def varied(x, variant, rng):
    if variant == "empty" and x.ndim:
        return x.narrow(rng.choice((0, -1)), 0, 0)
    if variant == "extremes" and x.numel() and x.is_floating_point():
        x = x.clone(memory_format=torch.contiguous_format)
        for value in rng.sample((torch.nan, torch.inf, -torch.inf, 0), 2):
            x.view(-1)[rng.randrange(x.numel())] = value
    return x


def outcome(op, sample):
    """Eager's result, or its error."""
    try:
        return op(*sample[0], **sample[1])
    except Exception as error:
        return error


def compiled_results(op, samples):
    leaves, spec = pytree.tree_flatten(samples)
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    graphs = []

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], spec)
        return [op(*args, **keywords) for args, keywords in calls]

    def compiler(graph, _):
        captured = Captured(lambda: graph, graph.forward, Facts((), (), ()))
        graphs.append(BoundGraph(captured, {}, None, Wishes()))
        run = functools.partial(graphs[0])
        run._boxed_call = True
        return run

    try:
        fast = aot_function(function, compiler, decompositions=decompositions())
        return fast(*(leaves[n] for n in places))
    except Exception as error:
        if graphs:
            raise
        raise UntraceableError from error


def sharing(*trees):
    tensors = [x for x in pytree.tree_leaves(trees) if isinstance(x, torch.Tensor) and x.numel()]
    places = [x.untyped_storage().data_ptr() for x in tensors if x.layout is torch.strided]
    return [places.index(place) for place in places]


def assert_same(sample, got, expected):
    assert sharing(sample, got) == sharing(sample, expected), "they share other memory"
    for ours, theirs in zip(*map(pytree.tree_leaves, (got, expected)), strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.numel():
            tolerance = TOLERANCES.get(theirs.dtype, 1e-4)
            scale = max(float(theirs.to_dense().double().abs().nan_to_num(0, 0).max()), 1)
            limits = {"rtol": tolerance, "atol": tolerance * scale}
            if ours.layout is torch.strided and ours.shape == theirs.shape:
                # Whether an infinity meets a weight of 0 depends on the formula.
                either = (ours.isnan() | theirs.isnan()) & ~ours.isfinite() & ~theirs.isfinite()
                ours, theirs = (x.masked_fill(either, 0) for x in (ours, theirs))
        else:
            limits = {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)


def faults_of(op, samples):
    """Each sample on which the two differ, with how."""
    pairs = [(sample, outcome(op, sample)) for sample in samples]
    groups = [[pair] for pair in pairs if isinstance(pair[1], Exception)]
    groups.append([pair for pair in pairs if not isinstance(pair[1], Exception)])
    for group in filter(None, groups):
        first, expected = group[0]
        try:
            results = compiled_results(op, [sample for sample, _ in group])
        except Exception as error:
            if len(group) > 1:
                groups += ([pair] for pair in group)
            elif not isinstance(error, UntraceableError) and not isinstance(expected, Exception):
                yield first, f"it raised {error!r}"
            continue
        for (sample, expected), got in zip(group, results, strict=True):
            try:
                if isinstance(expected, Exception):
                    assert not any(map(torch.numel, pytree.tree_leaves(got))), repr(expected)
                else:
                    assert_same(sample, got, expected)
            except AssertionError as error:
                yield sample, " ".join(str(error).split())


def faults_in(op):
    rng = random.Random(op.full_name)
    kinds = {
        variant: list(samples_of(op, variant, rng))
        for variant, dtype in VARIANTS.items()
        if dtype in op.supported_dtypes("cpu")
        and (variant != "negative" or INDEXED.search(op.name))
        and not (variant in TIED and op.name in ("argsort", "sort", "topk"))
        and not (variant in UNFAIR and UNFAIR[variant].search(op.full_name))
    }
    wrong = op.error_inputs("cpu") if op.error_inputs_func else ()
    given = (x.sample_input for x in wrong if "out" not in x.sample_input.kwargs)
    kinds["errors"] = [((x.input, *x.args), x.kwargs) for x in given]
    for variant, samples in kinds.items():
        for sample, how in faults_of(op, samples):
            shown = pytree.tree_map_only(torch.Tensor, lambda x: (x.dtype, *x.shape), sample)
            yield f"{op.full_name}, {variant}: {how:.300} for {shown}"


def pytest_generate_tests(metafunc):
    metafunc.parametrize("part", range(SLICES) if metafunc.config.getoption("--long") else [None])


def test_operators_agree_with_eager(part):
    quick = [op for op in operators() if op.full_name in QUICK]
    assert len(quick) == len(QUICK)
    with warnings.catch_warnings(action="ignore"):
        chosen = quick if part is None else operators()[part::SLICES]
        faults = [fault for op in chosen for fault in faults_in(op)]
    assert not faults, "\n".join(faults)
