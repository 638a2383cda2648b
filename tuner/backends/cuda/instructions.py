"""The PTX behind the instructions of the loop IR, each as a small function of the same name."""

from __future__ import annotations

from collections.abc import Iterable

from registry.target.instructions import INSTRUCTIONS

_DEPTHS = {"f16": 16, "bf16": 16, "tf32": 8, "s8": 32, "u8": 32}
_DOTS = {each.name: each.intrinsic for each in INSTRUCTIONS if each.isa == "cuda"}
_ORDERING = {
    "commit": "cp.async.commit_group",
    "wait": "cp.async.wait_group",
    "publish": "fence.proxy.async.shared::cta",
    "wgmma_fence": "wgmma.fence.sync.aligned",
    "wgmma_commit": "wgmma.commit_group.sync.aligned",
    "wgmma_wait": "wgmma.wait_group.sync.aligned",
}
_SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'

# Where a matrix starts, the bytes from one panel to the next and from eight rows to the next, and
# the length of the swizzled rows.
DESCRIPTOR = """\
__device__ inline unsigned long long tb_descriptor(const void* at, int row, int panel) {
  const unsigned low = (unsigned)__cvta_generic_to_shared(at) >> 4 & 0x3fff | panel >> 4 << 16;
  const unsigned high = row >> 1 | (row == 128 ? 1u : row == 64 ? 2u : 3u) << 30;
  return (unsigned long long)high << 32 | low;
}"""


def ordering(name: str) -> str:
    """The statement for a `Sync`. A number at the end of its name is the groups left running."""
    if name == "barrier":
        return "__syncthreads();"
    stem, _, count = name.rpartition("_")
    text = f"{_ORDERING[stem]} {count}" if count.isdigit() else _ORDERING[name]
    return f'asm volatile("{text};" ::: "memory");'


def definition(name: str) -> str | None:
    """Of the function `tb_<name>`, if that is an instruction."""
    match name.split("_"):
        case ["copy", size]:
            text = f"cp.async.{'cg' if size == '16' else 'ca'}.shared.global [%0], [%1], {size}, %2"
            inputs = [_SHARED.format("to"), '"l"(from)', '"r"(valid)']
            return _function(name, "void* to, const void* from, int valid", text, [], inputs)
        case ["ldmatrix", *trans]:
            kind = ".".join(["x4", *trans])
            text = f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16 {_listed(0, 4)}, [%4]"
            outputs, inputs = _each("=r", "to", 4), [_SHARED.format("row")]
            return _function(name, "int* to, const void* row", text, outputs, inputs)
        case ["mma", a, b]:
            kind, total, constraint = _sum_of(a)
            text = f"mma.sync.aligned.m16n8k{_DEPTHS[a]}.row.col.{total}.{a}.{b}.{total} "
            text += ", ".join([_listed(0, 4), _listed(4, 4), _listed(8, 2), _listed(0, 4)])
            inputs = [*_each("r", "a", 4), *_each("r", "b", 2)]
            parameters = f"{kind}* d, const int* a, const int* b"
            return _function(name, parameters, text, _each(constraint, "d", 4), inputs, False)
        case ["wgmma", a, b, columns, *transposed]:
            (kind, total, constraint), count = _sum_of(a), int(columns) // 2
            # The leading flags say: add to the sum, and negate neither factor.
            flags = {8: "1, 1, 1", 16: ", ".join(["1, 1, 1", *transposed]), 32: "1"}[_DEPTHS[a]]
            text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{_DEPTHS[a]}.{total}.{a}.{b} "
            text += f"{_listed(0, count)}, %{count}, %{count + 1}, {flags}"
            sides = ", ".join(f"const void* {x}, int {x}_row, int {x}_panel" for x in "ab")
            inputs = [f'"l"(tb_descriptor({x}, {x}_row, {x}_panel))' for x in "ab"]
            outputs = _each(constraint, "d", count)
            return _function(name, f"{kind}* d, {sides}", text, outputs, inputs)
        case ["hold"]:  # Keeps the compiler from reading a sum before the wait for it.
            sums = map(_sum_of, ("f16", "s8"))
            return "\n".join(
                _function(name, f"{k}* d", "", _each(c, "d", 1), []) for k, _, c in sums
            )
        case _ if name in _DOTS:
            return (
                f"__device__ inline int tb_{name}(int a, int b, int sum) {{\n"
                f'  asm("{_DOTS[name]} %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));\n'
                "  return sum;\n}"
            )
    return None


def _function(
    name: str,
    parameters: str,
    text: str,
    outputs: Iterable[str],
    inputs: Iterable[str],
    in_memory: bool = True,
) -> str:
    operands = [", ".join(outputs), ", ".join(inputs), *['"memory"'] * in_memory]
    return (
        f"__device__ __forceinline__ void tb_{name}({parameters}) {{\n"
        f'  asm volatile("{text}{";" * bool(text)}"\n      : {" : ".join(operands)});\n}}'
    )


def _sum_of(factor: str) -> tuple[str, str, str]:
    """Its type in C and in PTX, and the constraint for a register of it."""
    return ("int", "s32", "+r") if _DEPTHS[factor] == 32 else ("float", "f32", "+f")


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _each(constraint: str, array: str, count: int) -> list[str]:
    return [f'"{constraint}"({array}[{n}])' for n in range(count)]
