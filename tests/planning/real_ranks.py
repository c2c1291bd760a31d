"""On four processes, trains small Transformers models in each layout, and counts a steady step."""

import gc
import json
import os
import sys
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import cache, partial
from itertools import count
from pathlib import Path

import peft
import torch
import transformers
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism

import flopwatch as fw
from tests.planning.forecast_cases import CASES, MODELS, RANKS, Case


@cache
def mesh_of(**sizes):
    """Each of gloo's groups has threads that never rest, so cases share them."""
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@cache
def transformers_mesh(tp):
    config, _, meshes = transformers.PreTrainedModel.prepare_distribute_model(DistributedConfig(tp_size=tp))
    return config, meshes


def built(case):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[case.model], use_cache=False)
    dtype = torch.bfloat16 if case.precision == "bf16-true" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if case.lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=case.lora, target_modules="all-linear"), model)
    if case.checkpointing != "none":
        options = {"context_fn": selective_contexts} if case.checkpointing == "selective" else {}
        model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    return model


def selective_contexts():
    """Keeps the results of attention and of every second product."""
    products = {False: count(), True: count()}

    def policy(context, op, *args, **kwargs):
        is_product = op is torch.ops.aten.mm.default
        is_kept = "attention" in str(op) or (is_product and next(products[context.is_recompute]) % 2 == 0)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Chunk(nn.Module):
    """Some of a model's blocks. The first chunk also looks the tokens up, and the last returns the loss."""

    def __init__(self, model, index, chunks, ids):
        super().__init__()
        body, size = model.model, len(model.model.layers) // chunks
        self.embedding = body.embed_tokens if index == 0 else None
        self.layers = body.layers[index * size : (index + 1) * size]
        self.norm, self.head = (body.norm, model.lm_head) if index == chunks - 1 else (None, None)
        self.rotary, self.ids = body.rotary_emb, ids

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        angles = self.rotary(x, torch.arange(self.ids.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        if self.head is None:
            return x
        return nn.functional.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), self.ids.flatten())


def split_as_planned(model, case):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach())  # As in loading, weights are tied afterwards.
    model.maybe_distribute_model(model, *transformers_mesh(case.tp))
    model.tie_weights()


def split_with_the_sequence(model, mesh):
    """As torchtitan does."""
    columns, rows = parallel.ColwiseParallel, partial(parallel.RowwiseParallel, output_layouts=Shard(1))
    norm = partial(parallel.SequenceParallel, use_local_output=True)
    plan = {
        "model.embed_tokens": rows(input_layouts=Replicate()),
        "model.norm": norm(),
        "lm_head": columns(input_layouts=Shard(1), use_local_output=False),
    }
    block = {
        "input_layernorm": norm(),
        "post_attention_layernorm": norm(),
        "self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        "mlp": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        **{f"self_attn.{name}_proj": columns() for name in "qkv"},
        **{f"mlp.{name}_proj": columns() for name in ("gate", "up")},
        **{name: rows() for name in ("self_attn.o_proj", "mlp.down_proj")},
    }
    plan |= {f"model.layers.*.{name}": style for name, style in block.items()}
    parallel.parallelize_module(model, mesh, plan, src_data_rank=None)


def divide_experts(model, case):
    """Returns the ranks that share the same experts. Tokens go round the experts, as a forecast assumes."""
    mesh = mesh_of(same=RANKS // case.ep, ep=case.ep, tp=1)
    apply_expert_parallelism(model, mesh["ep"], mesh["tp"], model._expand_parallel_plan(model.ep_plan))

    def in_turn(router, given, chosen):
        return *chosen[:2], torch.arange(chosen[2].numel()).view_as(chosen[2]).remainder_(router.num_experts)

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(in_turn)
    return mesh["same"]


class QuietReduceScatter(DefaultReduceScatter):
    """Gloo has none. It all-reduces a copy of the input, which NCCL would not make, and which no counter is to see."""

    def __call__(self, *args, **kwargs):
        work = super().__call__(*args, **kwargs | {"async_op": True})
        with _disable_current_modes():
            work.wait()


def shard(root, blocks, case, mesh, experts_mesh):
    options = {"mesh": mesh["replicas", "shards"] if case.replicas > 1 else mesh["shards"]}
    if case.precision in ("bf16-master", "bf16-mixed"):
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if case.pp > 1:
        options["reshard_after_forward"] = False
    if experts_mesh is not None:  # They travel with their block, as in torchtitan.
        experts = ShardPlacementResult(Shard(0), FSDPMeshInfo(experts_mesh, shard_mesh_dim=0))
        options["shard_placement_fn"] = lambda weight: experts if weight.ndim == 3 else None
    for block in blocks:
        fully_shard(block, **options)
    fully_shard(root, **options)
    for module in filter(lambda each: isinstance(each, FSDPModule), root.modules()):
        for group in module._get_fsdp_state()._fsdp_param_groups:  # The public setter takes only one.
            group._reduce_scatter_comm = QuietReduceScatter()


def accumulating(model, ids, case):
    is_ddp = isinstance(model, DistributedDataParallel)
    for left in reversed(range(case.micro_batches)):
        with model.no_sync() if is_ddp and left else nullcontext():
            with torch.autocast("cpu", enabled=is_ddp and case.precision == "bf16-mixed"):
                loss = model(ids) if case.sequence_parallel else model(ids, labels=ids).loss
            loss.backward()


def pipelined(chunks, ids, case, mesh):
    stages = [
        pipelining.PipelineStage(chunk, index, case.pp * case.vpp, torch.device("cpu"), group=mesh.get_group())
        for index, chunk in chunks.items()
    ]
    kind = pipelining.ScheduleInterleaved1F1B if case.vpp > 1 else pipelining.Schedule1F1B
    schedule = kind(stages if case.vpp > 1 else stages[0], case.micro_batches, lambda loss, target: loss)
    batch = ids.repeat(case.micro_batches, 1)
    ends = distributed.new_group([0, RANKS - 1]) if MODELS[case.model].get("tie_word_embeddings") else None

    def passes():
        schedule.step(*[batch] * (0 in chunks), target=batch, return_outputs=False)
        for layer in (each for chunk in chunks.values() for each in (chunk.embedding, chunk.head) if each and ends):
            distributed.all_reduce(layer.weight.grad, group=ends)

    return passes


def measured(case):
    mesh = mesh_of(pp=case.pp, replicas=case.replicas, shards=case.dp // case.replicas, tp=case.tp)
    model, stage = built(case), mesh["pp"].get_local_rank()
    ids = torch.randint(model.config.vocab_size, (case.micro_batch, case.seq))
    if case.sequence_parallel:
        split_with_the_sequence(model, mesh["tp"])
    elif case.tp > 1:
        split_as_planned(model, case)
    experts_mesh = divide_experts(model, case) if case.ep > 1 else None
    chunks, total = {0: model}, case.pp * case.vpp
    if case.pp > 1 or case.sequence_parallel:
        chunks = {at: Chunk(model, at, total, ids) for at in range(stage, total, case.pp)}
    if case.sharding != "ddp":
        for chunk in chunks.values():
            shard(chunk, getattr(chunk, "model", chunk).layers, case, mesh, experts_mesh)
    elif case.dp > 1:
        chunks = {
            0: DistributedDataParallel(model, gradient_as_bucket_view=not case.torch_native, broadcast_buffers=False)
        }
    model = nn.ModuleList(chunks.values())
    passes = pipelined(chunks, ids, case, mesh["pp"]) if case.pp > 1 else partial(accumulating, chunks[0], ids, case)

    # A CPU's default updates one weight at a time. A fused update takes the weights of one mesh.
    groups = {}
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        groups.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW([{"params": each} for each in groups.values()], fused=True)
    counter = fw.Counter(model, memory=True)
    is_counted = distributed.get_rank() % (RANKS // case.pp) == 0
    # DDP makes its buckets again in its second step.
    for is_steady in [False] * (1 + (case.sharding == "ddp" and case.dp > 1)) + [True]:
        with ExitStack() as stack:
            stack.enter_context(parallel.loss_parallel() if case.sequence_parallel else nullcontext())
            stack.enter_context(counter if is_steady and is_counted else nullcontext())
            passes()
            optimizer.step()
            optimizer.zero_grad(set_to_none=case.torch_native)
    if not is_counted:
        return None
    return {name: getattr(counter.report, name) for name in ("matmul_flops", "communicated_bytes", "peak_bytes")}


def run_rank(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    distributed.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(seconds=120), RANKS, rank)
    results = {name: measured(case) for name, case in CASES.items()}
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


def main(folder):
    """Imports take longer than all the training. So they happen once, before a fork, and not under torchrun."""
    built(Case("experts", 8))
    fw.count(built(Case("llama", 8, lora=1)), torch.zeros(1, 8, dtype=torch.long))
    gc.freeze()
    torch.multiprocessing.start_processes(
        run_rank, (folder,), RANKS, start_method="fork" if sys.platform == "linux" else "spawn"
    )


if __name__ == "__main__":
    main(sys.argv[1])
