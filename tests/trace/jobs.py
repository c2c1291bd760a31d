"""Plays a distributed job, and writes each rank's trace as Kineto would on CUDA. Times are in microseconds."""

import gzip
import json
from contextlib import contextmanager
from itertools import count

from tests.trace.kineto import document, launched, operator, span

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"
TRANSFER = 100
_KERNELS = {"allreduce": "AllReduce_Sum_f32_RING_LL", "broadcast": "Broadcast_RING_LL"}


class Job:
    """Each rank has a clock of its own. A collective ends on all its ranks TRANSFER after the last has arrived."""

    def __init__(self, size):
        self.ranks = range(size)
        self.now = [0] * size
        self.events = [[] for _ in self.ranks]
        self._ids = count(1)

    def kernel(self, rank, op, name, length, *inputs, more=None):
        """The host launches it just before the device is free."""
        id, start = next(self._ids), self.now[rank]
        self.events[rank] += [
            operator(op, start + 1, 6, *inputs, id=id, more=more),
            *launched(name, start + 2, start + 10, length, id, id=id, **(more or {})),
        ]
        self.now[rank] += length

    def compute(self, length, slow=None):
        """A product of 60 MACs. `slow` has the extra time of some ranks."""
        for rank in self.ranks:
            self.kernel(rank, "aten::mm", GEMM, length + (slow or {}).get(rank, 0), (3, 4), (4, 5))

    def load_data(self, rank, length):
        name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        self.events[rank].append(span("user_annotation", name, self.now[rank] + 8, length - 8))
        self.now[rank] += length

    def collective(self, group=None, name="0", kind="allreduce", elements=1000):
        group = list(group or self.ranks)
        end = max(self.now[rank] for rank in group) + TRANSFER
        for rank in group:
            self.call(rank, end - self.now[rank], group, name, kind, elements)

    def call(self, rank, length, group=None, name="0", kind="allreduce", elements=1000):
        """One rank's part alone."""
        group = list(group or self.ranks)
        facts = {
            "Collective name": kind,
            "In msg nelems": elements,
            "Out msg nelems": elements,
            "dtype": "Float",
            "Group size": len(group),
            "Process Group Name": name,
            "Process Group Ranks": str(group),
        }
        kernel = f"ncclDevKernel_{_KERNELS.get(kind, 'SendRecv')}(ncclDevKernelArgsStorage<4096ul>)"
        self.kernel(rank, "record_param_comms", kernel, length, more=facts)

    @contextmanager
    def around(self, name, category="user_annotation", inset=0):
        starts = list(self.now)
        yield
        for events, start, end in zip(self.events, starts, self.now, strict=True):
            args = {"Python module id": int(name.rpartition("_")[2])} if category == "python_function" else {}
            events.append(span(category, name, start + inset, end - start - 2 * inset, args))

    def step(self, number):
        return self.around(f"ProfilerStep#{number}")

    def module(self, name, depth=1):
        return self.around(f"nn.Module: {name}", "python_function", inset=depth / 4)

    def write(self, folder, name="rank{}.json", ranks=None, states_rank=True):
        """The hosts' clocks are seconds apart, and the last rank's is the earliest."""
        paths = []
        for rank in self.ranks if ranks is None else ranks:
            skewed = [event | {"ts": event["ts"] - 3_000_000 * rank} for event in self.events[rank]]
            info = {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": len(self.ranks)}}
            content = json.dumps((info if states_rank else {}) | document(skewed)).encode()
            paths.append(folder / name.format(rank))
            paths[-1].write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return paths


def data_parallel(size=4, slow=None, steps=(1, 2)):
    """A step is 1,000 of compute and one all-reduce."""
    job = Job(size)
    for number in steps:
        with job.step(number):
            job.compute(1000, slow)
            job.collective()
    return job
