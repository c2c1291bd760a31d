"""Forecasts a published inference run from its configuration alone."""

import json
import math
import re
from dataclasses import replace
from functools import cache

from benchmarks.published_runs.rows import GIB, Prediction, target_of, times_for
from flopwatch.hardware.precisions import has_dtype
from flopwatch.planning.forecasts.serving.forecast import Service
from flopwatch.planning.forecasts.serving.layout import ENGINES, ServingLayout
from flopwatch.planning.forecasts.serving.steps import record_steps

# The first pattern that matches counts.
FRAMEWORKS = {
    # Its kernel for grouped queries came with version 0.8.
    r"(tensorrt|trt).?llm v?0\.[0-7]\b": replace(ENGINES["tensorrt-llm"], grouped_attention=False),
    "tensorrt|trt": ENGINES["tensorrt-llm"],
    "gpt.?fast|torchao": ENGINES["gpt-fast"],
    "vllm|sglang": ENGINES["vllm"],
    r"transformers|hugging|\bhf\b|optimum|bitsandbytes|eager|pytorch": ENGINES["transformers"],
    "": ENGINES["vllm"],
}


def engine_of(row):
    framework, precision = (row.get("framework") or "").lower(), row.get("precision") or {}
    engine = next(each for pattern, each in FRAMEWORKS.items() if re.search(pattern, framework))
    if row.get("compile") and not engine.fused_kernels:
        engine = ENGINES["gpt-fast"]
    elif row.get("compile") is False and engine == ENGINES["gpt-fast"]:
        engine = replace(ENGINES["transformers"], paged_cache=True)
    # NVIDIA's fp8 and fp4 checkpoints for TensorRT-LLM quantize the cache too.
    usual = "fp8" if engine.fused_quantization and re.search("(?<!mx)fp[48]", precision.get("weights") or "") else ""
    return replace(
        engine,
        kv_cache="fp8" if re.search("8|4", precision.get("kv_cache") or usual) else "auto",
        continuous_batching=row.get("stage") == "continuous_batching",
    )


def quantization_of(row):
    """As a checkpoint's config would state it. An unknown name stands for 16 bits."""
    name = ((row.get("precision") or {}).get("weights") or "").lower()
    if "mxfp4" in name and any("expert" in key for key in row["model"]["config"]):
        return {"quant_method": "mxfp4"}
    if not (bits := re.search(r"(?<!\d)[48](?!\d)", name) or re.search("awq|gptq", name)):
        return None
    group = re.search(r"groups? of (\d+)", row.get("notes") or "", re.IGNORECASE)
    weights, layout = {"num_bits": 8, "type": "int", "strategy": "channel"}, "pack-quantized"
    if "fp8" in name:
        weights, layout = weights | {"type": "float"}, "float-quantized"
    elif "fp4" in name:
        weights, layout = {"num_bits": 4, "type": "float", "group_size": 16}, "nvfp4-pack-quantized"
    elif bits[0] != "8":
        weights = {"num_bits": 4, "type": "int", "group_size": int(group[1]) if group else 128, "symmetric": False}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": [] if re.search("gpt.?fast", row.get("framework") or "") else ["lm_head"],
    }


@cache
def steps_of(description):
    """One device's kernels stand for all, so that rows share their recordings."""
    config, seq, output_tokens, precision = json.loads(description)
    with target_of(config) as target:
        return record_steps(target, seq, output_tokens, precision, hardware="h100-sxm")


def model_of(row, device):
    config = dict(row["model"]["config"])
    seq, output_tokens = row.get("seq") or 1, row.get("output_tokens") or 1
    if quantization := quantization_of(row):
        config["quantization_config"] = quantization
    if config["model_type"] in ("gpt2", "gptj", "gpt_bigcode", "opt"):  # Their tables of positions have an end.
        name = "max_position_embeddings" if config["model_type"] == "opt" else "n_positions"
        config[name] = max(config.get(name, 0), seq + output_tokens)
    return json.dumps([config, seq, output_tokens, "bf16-true" if has_dtype(device, "bfloat16") else "16-true"])


def layout_of(row, experts):
    """Experts that are divided take all the GPUs of a stage. Any other GPUs that are left hold replicas."""
    gpus, pp = row["gpus"], row.get("pp") or 1
    tp = row.get("tp") or max(gpus // pp, 1)
    ep = (row.get("ep") or 1) if experts else 1
    if ep > 1 and max(tp, ep) * pp < gpus:
        ep = gpus // pp
    ep = ep if ep % tp == 0 else math.gcd(ep, tp)
    return ServingLayout(replicas=max(gpus // (max(tp, ep) * pp), 1), tp=tp, pp=pp, ep=ep)


def predict(row, changed=None):
    times = times_for(row, changed)
    steps = steps_of(model_of(row, times.cluster.device))
    found = Service(steps, engine_of(row), times, layout_of(row, steps.decode.experts)).forecast(row.get("batch") or 1)
    whole_batch = found.batch / found.tokens_per_second
    seconds = {"prefill": found.first_token_seconds, "static_batch": whole_batch}.get(row.get("stage"))
    allocated = found.peak_bytes / GIB
    return Prediction(
        seconds or found.token_seconds, allocated, allocated * (1 + times.rate["allocator_share"]), "serving"
    )
