"""Small logs in TVM's formats, made up for the tests."""

import json

from registry.exchange.meta_schedule import RECORD_FILE, WORKLOAD_FILE


def ansor(times, size=8, target="llvm -keys=cpu", error_no=0):
    task = [json.dumps(["matmul", size, "float32"]), target, [2, 64, 64], "", 0, []]
    state = [[], [["SP", 2, 0, size, [2, 4], 1], ["PR", 2, 0, "auto_unroll_max_step$8"]]]
    return json.dumps({"i": [task, state], "r": [times, error_no, 0.3, 1700000000], "v": "v0.6"})


def meta_record(number, times, kind="llvm"):
    trace = [[["GetSBlock", [], ["Y", "main"], ["b0"]]], []]
    target = kind and {"kind": kind, "keys": ["cpu"], "num-cores": 2, "tag": ""}
    record = [trace, times, target, [["TENSOR", "float32", [number + 1, 8]]]]
    return json.dumps([number, record], separators=(",", ":"))


def meta_folder(folder, workloads, records):
    folder.mkdir()
    (folder / WORKLOAD_FILE).write_text("".join(f"{line}\n" for line in workloads))
    (folder / RECORD_FILE).write_text("".join(f"{line}\n" for line in records))
    return folder


def meta_workload(number):
    return json.dumps([str(2**64 - 1 - number), f"bW9kdWxl{number}"], separators=(",", ":"))
