"""Run by torchrun, with two processes. Each rank writes what it saw under DDP, FSDP2 and tensor parallelism."""

import faulthandler
import io
import json
import signal
import sys
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flopwatch as fw
from flopwatch.errors import MonitorFailureWarning
from tests.training.models import GPT, PEAK, ids, loss_of, train

BATCH, LENGTH = 4, 6


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model), ids(BATCH, LENGTH).chunk(2)[distributed.get_rank()]


def fsdp(model):
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model, ids(BATCH, LENGTH).chunk(2)[distributed.get_rank()]


def tensor_parallel(model):
    plan = {f"layers.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("out", "down")}
    plan["head"] = ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan), ids(BATCH, LENGTH)


def trained(parallelise, step_for=lambda model: nullcontext, between=lambda model, batch: None, is_compiled=False):
    """The losses of three steps."""
    plain = GPT(dropout=0.1)
    model, batch = parallelise(plain)
    if is_compiled:
        plain.layers[0].norm1.compile(backend="eager")
    optimizer, step, losses = torch.optim.AdamW(model.parameters(), 0.01), step_for(model), []
    for _ in range(3):
        between(model, batch)
        with step():
            loss = loss_of(model(batch), batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def senders(report):
    """How many collectives each module has in each phase."""
    calls = Counter()
    for row in report.rows:
        calls[f"{row.module}:{row.phase}"] += row.calls * bool(row.communicated_bytes)
    return +calls


def described(report):
    collectives = {op: [part.calls, part.communicated_bytes] for op, part in report.by_op().items()}
    return {
        "flops": report.phase("forward").matmul_flops + report.phase("backward").matmul_flops,
        "params": report.params,
        "modules": [module.path for module in report.modules],
        "up_macs": report.module("layers.1.up").macs,
        "collectives": {op: figures for op, figures in collectives.items() if figures[1]},
        "senders": senders(report),
        "uncounted": report.uncounted,
    }


def under_the_monitor(parallelise, is_compiled=False):
    monitors = []

    def step_for(model):
        monitors.append(fw.Monitor(model, PEAK))
        # The other rank would hang here if a step communicated for the monitor's sake.
        return monitors[0].step if distributed.get_rank() == 0 or not is_compiled else nullcontext

    losses = trained(parallelise, step_for, is_compiled=is_compiled)
    (monitor,) = monitors
    job = monitor.gather(model_parallel=2 if parallelise is tensor_parallel else 1)
    job.print(printed := io.StringIO())
    monitor.print(printed)
    return {
        "losses": losses,
        "report": monitor.report and described(monitor.report),
        "job": [job.matmul_flops, job.tokens, job.communicated_bytes],
        "ranks": [figures and figures.matmul_flops for figures in job.ranks],
        "seconds": [figures and figures.seconds for figures in job.ranks],
        "slowest": [job.slowest_rank, job.seconds, job.mfu],
        "printed": printed.getvalue(),
        "notes": job.notes,
    }


def under_counter(parallelise):
    counters = []

    def step_for(model):
        counters.append(fw.Counter(model))
        return lambda: counters[0]

    return {"losses": trained(parallelise, step_for), "report": described(counters[0].report)}


def beside_count(parallelise):
    reports = []

    def count(model, batch):
        fw.count(model, batch)
        reports.append(fw.count(model, batch, backward=True, optimizer="adamw"))

    return {"losses": trained(parallelise, between=count), "report": described(reports[-1])}


def under_fsdp1(use_orig_params):
    plain, batch = GPT(), ids(BATCH, LENGTH)
    options = {"auto_wrap_policy": ModuleWrapPolicy([type(plain.layers[0])]), "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(plain, device_id=torch.device("cpu"), **options)
    return senders(fw.count(model, batch, backward=True))


def on_one_rank_only():
    model, batch = ddp(GPT())
    monitor = fw.Monitor(model, peak_flops=1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if distributed.get_rank() == 1:
            train(monitor, model, batch)
        else:
            loss_of(model(batch), batch).backward()
    return {"warnings": len(caught), "notes": monitor.gather().notes}


SCHEDULES = {"ScheduleGPipe": 1, "Schedule1F1B": 1, "ScheduleInterleaved1F1B": 2, "ScheduleInterleavedZeroBubble": 2}
"""With the stages that each rank has."""
ROWS, MICRO_BATCHES, STAGE_WIDTH = 8, 4, 6


def in_a_pipeline(name, is_monitored):
    torch.manual_seed(0)
    rank, count, width = distributed.get_rank(), 2 * SCHEDULES[name], STAGE_WIDTH
    parts = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(count)]
    stages = [pipelining.PipelineStage(parts[at], at, count, torch.device("cpu")) for at in range(rank, count, 2)]
    schedule = getattr(pipelining, name)(stages if count > 2 else stages[0], MICRO_BATCHES, nn.functional.mse_loss)
    model = nn.ModuleList(parts[rank::2]) if count > 2 else parts[rank]
    monitor, batch, steps = fw.Monitor(model, PEAK), torch.randn(ROWS, width), []
    for _ in range(5):
        with monitor.step() if is_monitored else nullcontext():
            schedule.step(target=batch) if rank else schedule.step(batch)
        last = monitor.last
        steps.append(last and [last.matmul_flops, last.estimated, last.counted, last.samples])
    return {"steps": steps, "gradients": [weight.grad.tolist() for weight in model.parameters()]}


def attempt(function, *args):
    try:
        return function(*args)
    except MonitorFailureWarning:
        raise  # Ends both ranks. The other would wait in a collective.
    except Exception:
        traceback.print_exc()  # The ranks may be out of step from here on, and then no result is written.
        return traceback.format_exc()


def main(folder):
    warnings.simplefilter("error", MonitorFailureWarning)
    faulthandler.register(signal.SIGTERM, chain=True)  # Shows where a rank hung, once the other has given up.
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {"one rank": attempt(on_one_rank_only)}
    results["fsdp1"] = {"flat": attempt(under_fsdp1, False), "original": attempt(under_fsdp1, True)}
    for parallelise in (ddp, fsdp, tensor_parallel):
        results[parallelise.__name__] = {
            "plain": trained(parallelise),
            "monitor": attempt(under_the_monitor, parallelise),
            "compiled": attempt(under_the_monitor, parallelise, True),
            "counter": attempt(under_counter, parallelise),
            "count": attempt(beside_count, parallelise),
        }
    for name in SCHEDULES:
        results[name] = {"plain": in_a_pipeline(name, False), "monitor": in_a_pipeline(name, True)}
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
