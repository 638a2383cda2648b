"""The steps of a trace. Each is a checked function from one plan to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from registry.schedule.primitives import buffers, nesting, placement, restructure, tensorize
from registry.schedule.primitives.step import Outcome


class Primitive(NamedTuple):
    """`params` gives the kind of each argument, in the order that the stage's method takes them.

    A kind is `loop` or `operand` (the stage's own), `any_loop`, `stage` or `value`. A trailing
    `*` makes it a list, and `?` lets it be None.
    """

    apply: Callable[..., Outcome]
    params: Mapping[str, str]


PRIMITIVES = {
    "split": Primitive(nesting.split, {"loop": "loop", "factors": "value*"}),
    "fuse": Primitive(nesting.fuse, {"loops": "loop*"}),
    "reorder": Primitive(nesting.reorder, {"loops": "loop*"}),
    "parallel": Primitive(nesting.parallel, {"loop": "loop"}),
    "grain": Primitive(nesting.grain, {"turns": "value"}),
    "bind": Primitive(nesting.bind, {"loop": "loop", "axis": "value"}),
    "vectorize": Primitive(nesting.vectorize, {"loop": "loop"}),
    "unroll": Primitive(nesting.unroll, {"loop": "loop"}),
    "compute_at": Primitive(placement.compute_at, {"loop": "any_loop"}),
    "inline": Primitive(placement.inline, {"into": "stage?"}),
    "cache_write": Primitive(buffers.cache_write, {"at": "loop"}),
    "cache_read": Primitive(buffers.cache_read, {"operand": "operand", "at": "loop?"}),
    "pack": Primitive(buffers.pack, {"operand": "operand", "at": "loop?"}),
    "prefetch": Primitive(
        buffers.prefetch, {"operand": "operand", "loop": "loop", "distance": "value"}
    ),
    "rfactor": Primitive(restructure.rfactor, {"loop": "loop"}),
    "rewrite": Primitive(restructure.rewrite, {"name": "value", "params": "value"}),
    "tensorize": Primitive(tensorize.tensorize, {"loop": "loop", "instruction": "value?"}),
}
