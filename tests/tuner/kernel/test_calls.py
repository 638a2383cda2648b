"""Calling a compiled function: the native entry and the conversions behind it."""

import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from registry.errors import ArgumentError
from tests.tuner.runtime.programs import ADD, PARAMETERS, SUBTRACT, elementwise, native
from tuner.runtime import entry

SHAPE = (3, 4)
X = np.arange(12, dtype="float32").reshape(SHAPE)
Y = X * X


@pytest.fixture(scope="module")
def add():
    return native(elementwise("run", 12, 3, ADD), "xy", "z", SHAPE)


@pytest.fixture(scope="module")
def both():
    return native(elementwise("run", 12, 4, f"{ADD}\n{SUBTRACT}"), "xy", "sd", SHAPE)


class Exported:
    """An array that shows nothing but DLPack."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


def unaligned(array):
    copy = np.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
    "subclass": lambda a: a.copy().view(type("Tagged", (np.ndarray,), {})),
}


def test_plain_calls_run_no_python(add, both):
    frames, out, pair, frozen = [], np.empty_like(X), (X.copy(), X.copy()), read_only(Y)
    shifted = unaligned(X)
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    try:
        results = add(shifted, frozen), add(X, Y, out=out), both(X, Y), both(X, Y, out=pair)
    finally:
        sys.setprofile(None)
    assert not frames
    assert results[1] is out and results[3] is pair
    np.testing.assert_array_equal(results[:2], [X + Y] * 2)
    np.testing.assert_array_equal(results[2:], [(X + Y, X - Y)] * 2)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_and_written(add, layout):
    np.testing.assert_array_equal(add(layout(X), Y), X + Y)
    out = layout(np.full_like(X, np.nan))
    assert add(X, layout(Y), out=out) is out
    np.testing.assert_array_equal(out, X + Y)


def test_names_repeats_broadcasts_and_partial_out(add, both):
    np.testing.assert_array_equal(both(y=Y, x=X, out=None)[1], X - Y)
    np.testing.assert_array_equal(add(X, X), 2 * X)
    np.testing.assert_array_equal(add(X, y=np.broadcast_to(X[1], SHAPE)), X + X[1])
    out = np.empty_like(X)
    total, difference = both(X, Y, out=[None, out])
    assert difference is out and add(X, Y, out=(total,)) is total
    np.testing.assert_array_equal((total, difference), (X + Y, X - Y))


def test_dlpack(add):
    np.testing.assert_array_equal(add(Exported(X), Exported(np.asfortranarray(Y))), X + Y)


def test_torch_tensors(add):
    torch = pytest.importorskip("torch", reason="PyTorch comes with the bench extra")
    out = torch.empty(SHAPE)
    assert add(torch.tensor(X), torch.tensor(Y.T.copy()).T, out=out) is out
    np.testing.assert_array_equal(out.numpy(), X + Y)
    with pytest.raises(ArgumentError, match=r"input 'x'.*detach"):
        add(torch.ones(SHAPE, requires_grad=True), Y)
    with pytest.raises(ArgumentError, match="input 'y'"):
        add(X, torch.ones(SHAPE, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((X,), {}, r"missing input 'y': the kernel takes \(x: float32\[3,4\], y"),
        ((X, Y, Y), {}, "got 3 inputs"),
        ((X, Y), {"x": X}, "'x' is given twice"),
        ((X, Y), {"function": X}, "no input 'function'"),
        ((X, Y.astype("float64")), {}, "input 'y' must have dtype float32, not float64"),
        ((X, Y.view("int32")), {}, "input 'y' must have dtype float32, not int32"),
        ((X.reshape(4, 3), Y), {}, r"input 'x' must have shape \(3, 4\), not \(4, 3\)"),
        ((X[..., None], Y), {}, "input 'x' must have shape"),
        ((X.tolist(), Y), {}, "input 'x' must be a NumPy array.*not list"),
        ((X, None), {}, "not NoneType"),
        ((np.ma.masked_less(X, 2), Y), {}, "masked"),
        ((Exported(X, device=2), Y), {}, "another device"),
        ((X, Y), {"out": read_only(X)}, "output 'z' is read-only"),
        ((X, Y), {"out": np.empty((3, 3), "float32")}, "output 'z' must have shape"),
        ((X, Y), {"out": (X.copy(), X.copy())}, "one array for each output"),
        ((X, Y), {"out": Y}, "output 'z' overlaps input 'y'"),
        ((X[::-1], Y), {"out": X}, "output 'z' overlaps input 'x'"),
    ],
)
def test_wrong_calls_name_their_cause(add, args, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        add(*args, **keywords)


def test_overlap_is_exact_and_found_before_anything_is_written(add, both):
    block = np.ones(24, "float32")
    low, middle, high = (block[at : at + 12].reshape(SHAPE) for at in (0, 11, 12))
    for x, out in [(low, middle), (middle, low)]:
        with pytest.raises(ArgumentError, match="overlaps input"):
            add(x, Y, out=out)
    with pytest.raises(ArgumentError, match="output 'd' overlaps output 's'"):
        both(X, Y, out=(low, middle))
    assert (block == 1).all()
    np.testing.assert_array_equal(add(low, Y, out=high), 1 + Y)


def test_empty_and_scalar_arguments():
    nothing = np.empty((0, 5), "float32")
    empty = native(elementwise("run", 0, 3, ADD), "xy", "z", (0, 5))
    assert empty(nothing, nothing).shape == empty(nothing, y=nothing, out=nothing).shape == (0, 5)
    scalar = native(elementwise("run", 1, 3, ADD), "xy", "z", ())
    assert scalar(np.float32(2), np.array(3, "float32")) == 5


def test_large_outputs_are_aligned_writable_and_freed():
    add = native(elementwise("run", 5001, 3, ADD), "xy", "z", (5001,))
    x = np.ones(5001, "float32")
    results = [add(x, x) for _ in range(8)]
    assert all(type(z) is np.ndarray and z.flags.carray and (z == 2).all() for z in results)
    assert {z.ctypes.data % 64 for z in results} == {0}
    block = weakref.ref(results[0].base)
    del results
    assert block() is None


def test_calls_leave_reference_counts_alone(add, both):
    out = np.empty_like(X)
    watched = (X, Y, out, X.dtype)
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        add(X, Y), add(X, Y, out=out), both(X, Y), add(X, y=Y, out=out)
    assert list(map(sys.getrefcount, watched)) == before


def test_a_bad_index_is_an_error():
    failing = native(f"define i32 @run({PARAMETERS}) {{ ret i32 1 }}", "", "z", SHAPE)
    with pytest.raises(ArgumentError, match=r"index .* out of range"):
        failing()


def workspace_reporter(size):
    source = f"""define i32 @run({PARAMETERS}) {{
      %last = getelementptr i8, ptr %workspace, i64 {size - 1}
      store volatile i8 1, ptr %last
      %out = load ptr, ptr %args
      store ptr %workspace, ptr %out, align 4
      ret i32 0
    }}"""
    run = native(source, "", "z", (2,), size)
    return lambda: int(run().view("uint64")[0])


def test_each_thread_reuses_its_own_aligned_workspace():
    address, together = workspace_reporter(1000), threading.Barrier(4, timeout=30)

    def addresses(_):
        seen = {address() for _ in range(3)}
        together.wait()
        return seen

    with ThreadPoolExecutor(4) as threads:
        seen = [at for each in threads.map(addresses, range(4)) for at in each]
    assert len(seen) == len(set(seen)) == 4
    assert not any(at % 64 for at in seen)


def test_a_huge_workspace_is_not_kept():
    def mapped():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[0]) * 4096

    address = workspace_reporter(2 * entry.RETAINED_WORKSPACE_BYTES)
    before = mapped()
    assert address() % 64 == 0
    assert mapped() - before < entry.RETAINED_WORKSPACE_BYTES


def test_impossible_allocations_are_memory_errors():
    with pytest.raises(MemoryError, match="scratch"):
        workspace_reporter(1 << 60)()
    with pytest.raises(MemoryError):
        native(elementwise("run", 0, 1, ""), "", "yz", (1 << 58,))()
    assert workspace_reporter(64)()


def test_the_gil_is_released():
    wait = f"""define i32 @run({PARAMETERS}) {{
    entry:
      %flag = load ptr, ptr %args
      store atomic i32 1, ptr %flag seq_cst, align 4
      br label %wait
    wait:
      %spins = phi i64 [0, %entry], [%more, %wait]
      %more = add i64 %spins, 1
      %value = load atomic i32, ptr %flag seq_cst, align 4
      %unanswered = icmp eq i32 %value, 1
      %patient = icmp ult i64 %spins, 20000000000
      %again = and i1 %unanswered, %patient
      br i1 %again, label %wait, label %done
    done:
      %status = zext i1 %unanswered to i32
      ret i32 %status
    }}"""
    flag = np.zeros(1, "float32")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(native(wait, "", "z", (1,)), out=flag)
        while not flag.view("int32")[0] and not waiting.done():
            pass
        flag[0] = 7
        assert waiting.result()[0] == 7
