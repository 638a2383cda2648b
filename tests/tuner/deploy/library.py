"""An exported library, called as a C program would call it."""

import ctypes
import math
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("dtype", c_char_p), ("rank", c_int), ("shape", c_int64 * 16)),
        *(("data", c_void_p), ("capacity", c_size_t)),
    )

    def view(self):
        shape, dtype = self.shape[: self.rank], np.dtype(self.dtype.decode())
        data = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(self.data)
        return np.frombuffer(data, dtype).reshape(shape)


class Results(ctypes.Structure):
    _fields_ = (("count", c_size_t), ("tensors", POINTER(Tensor)))


class CError(Exception):
    pass


def tensors(inputs):
    def described(name, x):
        return Tensor(name.encode(), x.dtype.name.encode(), x.ndim, x.shape, x.ctypes.data)

    return (Tensor * len(inputs))(*(described(*each) for each in inputs.items()))


class Library:
    def __init__(self, folder, weights=None):
        self.c, self.model = ctypes.CDLL(str(folder / "libmodel.so")), c_void_p()
        self.c.tunebook_error.restype = self.c.tunebook_target.restype = c_char_p
        self.call("open", weights and bytes(weights), byref(self.model))

    def call(self, name, *arguments):
        if code := getattr(self.c, f"tunebook_{name}")(*arguments):
            raise CError(f"{code}: {self.c.tunebook_error().decode()}")

    def __call__(self, inputs, session=None):
        name, results = "session_run" if session else "run", Results()
        try:
            count = c_size_t(len(inputs))
            self.call(name, session or self.model, tensors(inputs), count, byref(results))
            return {x.name.decode(): x.view().copy() for x in results.tensors[: results.count]}
        finally:
            self.c.tunebook_free(byref(results))

    def session(self):
        return Session(self)


class Session:
    def __init__(self, library):
        self.library, self.handle = library, c_void_p()
        library.call("session_open", library.model, byref(self.handle))

    def __del__(self):
        self.library.c.tunebook_session_close(self.handle)

    def __call__(self, inputs):
        return self.library({x: np.ascontiguousarray(y) for x, y in inputs.items()}, self.handle)

    def reorder(self, rows):
        order = (c_int64 * len(rows))(*rows)
        self.library.call("session_reorder", self.handle, order, c_size_t(len(rows)))

    def reset(self):
        self.library.c.tunebook_session_reset(self.handle)
