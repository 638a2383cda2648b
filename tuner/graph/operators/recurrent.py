"""Recurrent layers: one product with all the inputs, and a scan that has the state's product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Operand, Value
from tuner.graph import assume
from tuner.graph.data import as_view, folded, of_shape, sized
from tuner.graph.operators import elementwise, formulas, products
from tuner.graph.operators.base import Operator
from tuner.graph.pointwise import pointwise
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute

Function = Callable[[Value], Value]

# Each function of x and its parameters, with their defaults.
ACTIVATIONS: dict[str, tuple[Callable[..., Operand], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (lambda x, alpha: elementwise.Elu(alpha).element(x), (1.0,)),
    "hardsigmoid": (formulas.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (formulas.leaky_relu, (0.01,)),
    "relu": (elementwise.Relu.element, ()),
    "scaledtanh": (lambda x, alpha, beta: te.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (elementwise.Sigmoid.element, ()),
    "softplus": (formulas.softplus, ()),
    "softsign": (elementwise.Softsign.element, ()),
    "tanh": (te.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: te.where(x > alpha, x, 0), (1.0,)),
}
Activation: TypeAlias = tuple[str, tuple[float, ...]]


class _Turn(NamedTuple):
    """What one step of one direction has. `state` is [parts, batch, hidden], the output first.

    `given(b, gate, j)` is the input's share of a gate. `weights` are [gates, hidden, hidden], and
    `biases` those that go with them.
    """

    state: Tensor
    given: Callable[[Value, Value | int, Value], Value]
    weights: View
    biases: View | None
    peepholes: View | None
    functions: Sequence[Function]

    def product(self, row: Callable[[Value, Value], Value], gates: range, name: str) -> Tensor:
        """[batch, gates, hidden]"""
        (_, batch, hidden), k = self.state.shape, te.reduce_axis(self.state.shape[2])
        return te.compute(
            (batch, len(gates), hidden),
            lambda b, g, j: te.sum(row(b, k) * self.weights[[g + gates.start, j, k]], k),
            name,
        )

    def output(self, b: Value, j: Value) -> Value:
        return self.state[0, b, j]


class Recurrent(Operator):
    """Its operands and results are those of ONNX's layers. `activations` has the functions of each
    direction in turn, whose arguments are kept within `clip`.

    A subclass has a method `cell`, which gives the parts of the next state at a batch and a unit.
    """

    activations: tuple[Activation, ...]
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    batch_first: bool = False
    clip: float | None = None
    hidden: int | None = None
    gates: ClassVar[int]
    parts: ClassVar[int] = 1

    def cell(self, turn: _Turn) -> Callable[[Value, Value], Sequence[Value]]:
        raise NotImplementedError

    def keeps_bias(self, gate: Value) -> Value | bool:
        """Whether the cell adds the gate's second bias itself, and not the input's product."""
        return False

    def define(
        self,
        x: View,
        w: View,
        r: View,
        bias: View | None = None,
        lengths: View | None = None,
        first_h: View | None = None,
        first_c: View | None = None,
        peepholes: View | None = None,
    ) -> list[View]:
        backwards = {"forward": [False], "reverse": [True]}.get(self.direction, [False, True])
        if (x.ndim, w.ndim, r.ndim) != (3, 3, 3):
            raise ModelError("its input and its weights must have three axes")
        sides, (hidden,) = len(backwards), fixed(r.shape[2:])
        width = self.gates * hidden
        if w.shape[:2] != (sides, width) or r.shape[:2] != (sides, width):
            raise ModelError(f"its weights do not fit {sides} directions of {hidden} units")
        if self.hidden not in (None, hidden):
            raise ModelError(f"its weights have {hidden} units, not {self.hidden}")
        swap = [1, 0, 2] if self.batch_first else [0, 1, 2]
        x = sized(x.transpose(swap), 2, w.shape[2])
        length, batch, _ = x.shape
        assume.at_most(1, length)
        biases = bias and bias.reshape([sides, 2, self.gates, hidden]).simple()
        given = self._projected(x, w, biases).in_memory().tensor()
        firsts = [
            y and of_shape(y.transpose(swap), [sides, batch, hidden]).simple()
            for y in (first_h, first_c)
        ]
        lengths = lengths and of_shape(lengths, [batch]).simple()

        def run(side: int) -> View:
            def own(y: View, *shape: Extent) -> View:
                return as_view(folded(y.slice(0, side, 1).reshape(shape))).simple()

            def start(at: list[Value]) -> Value:
                zero = te.cast(0, x.dtype)
                parts = [y[[side, *at[1:]]] if y else zero for y in firsts[: self.parts]]
                return _chosen(at[0], parts)

            def step(t: Value, state: Tensor) -> Tensor:
                count = len(self.activations) // sides
                turn = _Turn(
                    state,
                    lambda b, gate, j: given[t, b, side * width + gate * hidden + j],
                    weights,
                    biases and own(biases.slice(1, 1, 1), self.gates, hidden),
                    peepholes and own(peepholes, 3, hidden),
                    [self._function(each) for each in self.activations[side * count :]],
                )
                cell = self.cell(turn)

                def element(part: Value, b: Value, j: Value) -> Value:
                    new = _chosen(part, cell(b, j))
                    return te.where(t < lengths[[b]], new, state[part, b, j]) if lengths else new

                return te.compute(state.shape, element, "cell")

            weights = own(r, self.gates, hidden, hidden)
            first = compute([self.parts, batch, hidden], start, "first").tensor()
            return View.of(te.scan(length, step, first, reverse=backwards[side], name="steps"))

        steps = [run(side).in_memory() for side in range(sides)]
        return self._results(steps, backwards, lengths)

    def _projected(self, x: View, w: View, biases: View | None) -> View:
        """[length, batch, directions × gates × hidden], with the biases."""
        columns = w.shape[0] * w.shape[1]
        product = products.matmul(x, w.reshape([columns, w.shape[2]]).transpose([1, 0]))
        if biases is None:
            return product

        def joined(at: list[Value]) -> Value:
            first, second = (biases[[at[0], n, *at[1:]]] for n in (0, 1))
            return te.where(self.keeps_bias(at[1]), first, first + second)

        bias = compute([w.shape[0], *biases.shape[2:]], joined, "bias").reshape([columns])
        return pointwise(lambda a, b: a + b, product, folded(bias), name="add")

    def _function(self, activation: Activation) -> Function:
        name, parameters = activation

        def clipped(x: Value) -> Value:
            x = x if self.clip is None else te.minimum(te.maximum(x, -self.clip), self.clip)
            return te.cast(ACTIVATIONS[name][0](x, *parameters), x.dtype)

        return clipped

    def _results(
        self, steps: list[View], backwards: list[bool], lengths: View | None
    ) -> list[View]:
        """Beyond its length a sequence has zeros, and so has the state of an empty one."""
        length, _, batch, hidden = steps[0].shape
        sides = len(steps)

        def output(at: list[Value]) -> Value:
            t, side, b, j = at
            value = _chosen(side, [each[[t, 0, b, j]] for each in steps])
            return te.where(t < lengths[[b]], value, 0) if lengths else value

        def final(part: int) -> View:
            pairs = zip(steps, backwards, strict=True)
            ends = [each.slice(0, 0 if is_back else length - 1, 1) for each, is_back in pairs]

            def element(at: list[Value]) -> Value:
                value = _chosen(at[0], [each[[0, part, *at[1:]]] for each in ends])
                return te.where(lengths[at[1:2]] > 0, value, 0) if lengths else value

            state = compute([sides, batch, hidden], element, "last")
            return state.transpose([1, 0, 2]) if self.batch_first else state

        if sides == 1 and not lengths:
            outputs = steps[0].slice(1, 0, 1)
        else:  # The directions lie side by side, as the next layer reads them.
            outputs = compute([length, sides, batch, hidden], output, "outputs", [0, 2, 1, 3])
        outputs = outputs.transpose([2, 0, 1, 3]) if self.batch_first else outputs
        return [outputs, *map(final, range(self.parts))]


def _chosen(which: Value, options: Sequence[Value]) -> Value:
    value = options[-1]
    for n, option in enumerate(options[:-1]):
        value = te.where(which == n, option, value)
    return value


class Elman(Recurrent):
    gates = 1

    def cell(self, turn: _Turn) -> Callable[[Value, Value], Sequence[Value]]:
        product = turn.product(turn.output, range(1), "gates")
        return lambda b, j: [turn.functions[0](turn.given(b, 0, j) + product[b, 0, j])]


class GatedRecurrent(Recurrent):
    """The gates are update, reset and candidate. If it `resets_after`, the reset gate scales the
    candidate's product, and otherwise the state that goes into that."""

    resets_after: bool = False
    gates = 3

    def keeps_bias(self, gate: Value) -> Value | bool:
        return (gate == 2) & self.resets_after

    def cell(self, turn: _Turn) -> Callable[[Value, Value], Sequence[Value]]:
        f, g = turn.functions[:2]
        product = turn.product(turn.output, range(2 + self.resets_after), "gates")

        def gate(b: Value, n: int, j: Value) -> Value:
            return f(turn.given(b, n, j) + product[b, n, j])

        def after(b: Value, j: Value) -> Value:
            own = product[b, 2, j]
            return gate(b, 1, j) * (own + turn.biases[[2, j]] if turn.biases else own)

        if not self.resets_after:
            shape = turn.state.shape[1:]
            reset = te.compute(shape, lambda b, j: gate(b, 1, j) * turn.output(b, j), "reset")
            second = turn.product(lambda b, k: reset[b, k], range(2, 3), "candidate")

        def parts(b: Value, j: Value) -> list[Value]:
            own = after(b, j) if self.resets_after else second[b, 0, j]
            keep, candidate = gate(b, 0, j), g(turn.given(b, 2, j) + own)
            return [(1 - keep) * candidate + keep * turn.output(b, j)]

        return parts


class LongShortTerm(Recurrent):
    """The gates are input, output, forget and cell. If it `couples`, it forgets as it takes in."""

    couples: bool = False
    gates, parts = 4, 2

    def cell(self, turn: _Turn) -> Callable[[Value, Value], Sequence[Value]]:
        f, g, h = turn.functions[:3]
        product = turn.product(turn.output, range(4), "gates")

        def parts(b: Value, j: Value) -> list[Value]:
            def gate(n: int, memory: Value) -> Value:
                total = turn.given(b, n, j) + product[b, n, j]
                return f(total + turn.peepholes[[n, j]] * memory if turn.peepholes else total)

            old = turn.state[1, b, j]
            forget = 1 - gate(0, old) if self.couples else gate(2, old)
            new = forget * old + gate(0, old) * g(turn.given(b, 3, j) + product[b, 3, j])
            return [gate(1, new) * h(new), new]

        return parts
