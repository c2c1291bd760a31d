"""llm-analysis beside flopwatch, on the published runs that it can describe.

    pip install --no-deps llm-analysis==0.2.2 fire termcolor
    python -m benchmarks.published_runs.peer

It needs no Transformers for this, and so runs beside any release. It is given each device's figures from flopwatch's
table, and unlimited memory, so that it refuses no run for that. It knows no context parallelism, LoRA, latent attention
or continuous batching, so those runs are left out for both.
"""

import logging
import sys

from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
from llm_analysis.config import DtypeConfig, GPUConfig, ModelConfig, ParallelismConfig

from benchmarks.published_runs import rows as published
from benchmarks.published_runs import scoring

# Shares of the peak rate and of the bandwidth: its defaults, and those that its README advises.
EFFICIENCIES = {"llm-analysis": {"train": (1, 1), "inference": (1, 1)}}
EFFICIENCIES["as advised"] = {"train": (0.5, 0.9), "inference": (0.7, 0.9)}
BITS = {"int4": 4, "int8": 8, "fp8": 8}


def can_describe(row):
    is_latent = "kv_lora_rank" in row["model"]["config"]
    return not (row.get("cp", 1) > 1 or row.get("lora") or is_latent or row.get("stage") == "continuous_batching")


def analysis_of(row, efficiencies):
    config, cluster, precision = row["model"]["config"], published.times_for(row).cluster, row.get("precision", {})
    width = config.get("hidden_size") or config["n_embd"]
    # It counts two matrices in an MLP, so a gated one is given as half as wide again.
    inner = config.get("n_inner") or 1.5 * (config.get("moe_intermediate_size") or config["intermediate_size"])
    model = ModelConfig(
        name=row["model"]["name"],
        num_layers=config.get("num_hidden_layers") or config["n_layer"],
        n_head=config.get("num_attention_heads") or config["n_head"],
        hidden_dim=width,
        vocab_size=config["vocab_size"],
        max_seq_len=row["seq"] + row.get("output_tokens", 0),
        num_key_value_heads=config.get("num_key_value_heads"),
        expansion_ratio=inner / width,
        model_type="gpt2" if config["model_type"] == "gpt2" else "llama",
        moe_num_experts=config.get("num_local_experts") or config.get("num_experts", 1),
        moe_top_k=config.get("num_experts_per_tok", 1),
    )
    device, is_fp8 = cluster.device, "fp8" in (precision.get("matmul"), precision.get("weights"))
    peak = device.peak_flops["fp8" if is_fp8 and row["kind"] == "train" else "float16"] / 1e12
    gpu = GPUConfig(device.name, 1e5, device.bandwidth / 1e9, cluster.link / 1e9, 8e-6, peak)
    gpu.inter_node_bandwidth_in_GB_per_sec = cluster.network * cluster.gpus_per_node / 1e9
    bits = BITS.get(precision.get("weights"), 16)
    tp, dp = row["tp"], row["gpus"] // row["tp"] // row["pp"]
    layout = ParallelismConfig(tp, row["pp"], dp, row["ep"], tp if row.get("sequence_parallel") else 1)
    dtypes = DtypeConfig("", bits, 8 if is_fp8 and bits == 8 else 16, 16)
    rate, bandwidth = efficiencies[row["kind"]]
    return LLMAnalysis(model, gpu, dtypes, layout, flops_efficiency=rate, hbm_memory_efficiency=bandwidth)


def predict(row, efficiencies):
    analysis = analysis_of(row, efficiencies)
    if row["kind"] != "train":
        found = analysis.inference(row["batch"], row["seq"], row["output_tokens"])
        seconds = {"prefill": found["prefill_latency"], "decode": found["decode_latency"]}
        return published.Prediction(seconds.get(row["stage"], found["total_latency"] / row["output_tokens"]), 0, 0, "")
    micro_batch = row.get("micro_batch") or 1
    found = analysis.training(
        batch_size_per_gpu=micro_batch,
        gradient_accumulation_steps=row["global_batch"] // row["dp"] // micro_batch,
        seq_len=row["seq"],
        activation_recomputation=ActivationRecomputation(("none", "selective", "full").index(row["checkpointing"])),
        ds_zero=DSZeRO({"zero1": 1, "zero2": 2, "fsdp": 3}.get(row.get("sharding"), 0)),
        flash_attn=row.get("attention_kernel") != "unfused",
    )
    memory = found["(weight+op_state+grad+act)_memory_per_gpu"] / published.GIB
    return published.Prediction(found["latency_per_iter"], memory, memory, "")


def main():
    logging.disable(logging.CRITICAL)
    rows, found = [], {"flopwatch": {}, **{name: {} for name in EFFICIENCIES}}
    for row in filter(can_describe, published.read()):
        try:
            theirs = {name: predict(row, efficiencies) for name, efficiencies in EFFICIENCIES.items()}
        except AssertionError as error:
            print(f"llm-analysis refuses {row['id']}: {error}", file=sys.stderr)
            continue
        rows.append(row)
        for name, prediction in {"flopwatch": scoring.predict(row), **theirs}.items():
            found[name][row["id"]] = prediction
    times = [scoring.ratios(rows, each)["time"] for each in found.values()]
    print(f"| Median error | Runs | {' | '.join(found)} |\n| --- |{' --: |' * (len(found) + 1)}")
    for family, own in times[0].items():
        print(
            f"| {family} | {len(own)} | {' | '.join(f'{scoring.median_error(each[family]):.1%}' for each in times)} |"
        )
    summaries = [scoring.summary(rows, each) for each in found.values()]
    for name in scoring.TARGETS:
        print(f"| {name} | | {' | '.join(f'{each[name]:.1%}' for each in summaries)} |")


if __name__ == "__main__":
    main()
