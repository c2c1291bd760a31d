"""Traces written event by event, in the layout that Kineto has on CUDA. Times are in microseconds."""

import json

CPU = 4242
BASE = 7_322_141_834_000.25
H100 = "NVIDIA H100 80GB HBM3"


def span(category, name, start, duration, args=None, pid=CPU, tid=CPU):
    times = {"ts": BASE + start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args or {}}


def operator(name, start, duration, *inputs, id=0, dtype="c10::BFloat16", tid=CPU, more=None):
    """An input is a tensor's shape as a tuple, a list of such shapes, a scalar as text, or None."""

    def describe(value):
        if isinstance(value, tuple):
            return dtype, list(value), ""
        if isinstance(value, list):
            return "TensorList", [list(shape) for shape in value], ""
        return ("", [], "") if value is None else ("ScalarList" if value[0] == "[" else "Scalar", [], value)

    described = [describe(value) for value in inputs]
    keys = ("Input type", "Input Dims", "Concrete Inputs")
    args = {key: [each[column] for each in described] for column, key in enumerate(keys)}
    return span("cpu_op", name, start, duration, {"External id": id, **args, **(more or {})}, tid=tid)


def launched(name, at, start, duration, correlation, id=None, tid=CPU, category="kernel", device=0, **more):
    """A launch on the CPU at the time `at`, its kernel, and the arrow between them."""
    ids = {"correlation": correlation, **({} if id is None else {"External id": id})}
    geometry = {"device": device, "stream": 7, "grid": [8, 1, 1], "block": [128, 1, 1]}
    arrow = {"id": correlation, "cat": "ac2g", "name": "ac2g"}
    return [
        span(category, name, start, duration, {**ids, **geometry, **more}, pid=device, tid=7),
        {"ph": "f", "pid": device, "tid": 7, "ts": BASE + start, "bp": "e", **arrow},
        span("cuda_runtime", "cudaLaunchKernel", at, 2, {**ids, "cbid": 211}, tid=tid),
        {"ph": "s", "pid": CPU, "tid": tid, "ts": BASE + at, **arrow},
    ]


def document(events, devices=(H100,)):
    return {
        "schemaVersion": 1,
        "deviceProperties": [{"id": id, "name": name, "numSms": 132} for id, name in enumerate(devices)],
        "traceEvents": [{"ph": "M", "name": "process_name", "pid": CPU, "args": {"name": "python"}}, *events],
        "traceName": "trace.json",
    }


def write(folder, events, **options):
    path = folder / "trace.json"
    path.write_text(json.dumps(document(events, **options), indent=1))
    return path


def one_product():
    """3·4·5 = 60 MACs."""
    return [operator("aten::mm", 0, 10, (3, 4), (4, 5), id=1)]
