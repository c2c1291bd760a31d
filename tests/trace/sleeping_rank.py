"""Run by torchrun. It records two cycles of DDP over gloo. Rank 1 sleeps in the first, and rank 2 in the second."""

import sys
import time

import torch
from torch import distributed
from torch.profiler import profile, schedule, tensorboard_trace_handler

SLEEP = 0.5

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 8))
    handler = tensorboard_trace_handler(sys.argv[1], use_gzip=True)
    cycles = schedule(wait=0, warmup=2, active=2, repeat=2)
    with profile(schedule=cycles, on_trace_ready=handler, record_shapes=True) as profiler:
        for step in range(8):
            if distributed.get_rank() == {2: 1, 3: 1, 6: 2, 7: 2}.get(step):
                time.sleep(SLEEP)
            model(torch.ones(4, 16)).sum().backward()
            profiler.step()
    distributed.destroy_process_group()
