"""Forecasts a published training run from its configuration alone."""

import json
import re
from dataclasses import replace
from functools import cache

from benchmarks.published_runs.rows import GIB, Prediction, rated_device, target_of, times_for
from flopwatch.hardware.precisions import Precision, has_dtype
from flopwatch.planning.forecasts.layout import FRAMEWORKS, Layout, Trainer
from flopwatch.planning.forecasts.recording import record
from flopwatch.planning.forecasts.sizes import divisors
from flopwatch.planning.forecasts.training.forecast import fits, forecast
from flopwatch.planning.forecasts.training.plan import models_of

EAGER = Trainer(fused_kernels=False, fused_loss=False, attention_kernel="flash")

# What each trainer does by default, where a row leaves a setting open. The first pattern that matches counts.
TRAINERS = {
    "AutoModel": Trainer(),
    "Transformer Engine|NeMo|Bridge|Core|Primus": FRAMEWORKS["megatron"],
    # Before Transformer Engine: fused norms, activations and softmax, and gradients reduced after backward.
    "Megatron": replace(FRAMEWORKS["megatron"], fused_loss=False, overlap_data=False, attention_kernel="flash"),
    "torchtitan": replace(FRAMEWORKS["torchtitan"], fused_loss=False),  # Most of its runs compiled only the blocks.
    # Its runs name no version of FlashAttention. Their times at long lengths are those of the first.
    "Composer": replace(EAGER, fused_loss=True, attention_kernel="flash1"),
    "nanotron": replace(EAGER, fused_kernels=True, balanced_stages=True),
    "DeepSpeed": replace(EAGER, reentrant=True),
    "": EAGER,
}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def trainer_of(row):
    framework, fused, overlap = row.get("framework") or "", row.get("fused_kernels") or "", row.get("overlap") or {}
    trainer = next(each for pattern, each in TRAINERS.items() if re.search(pattern, framework))
    precision, kernel = row.get("precision") or {}, row.get("attention_kernel") or ""
    if re.search(r"\bTE\b|Transformer Engine|Liger", fused, re.IGNORECASE):
        trainer = replace(trainer, fused_kernels=True, fused_loss=True)
    if kernel and (kernel, trainer.attention_kernel) != ("flash", "flash1"):  # That one is a FlashAttention too.
        is_cudnn = re.search("engine|cudnn|3", kernel, re.IGNORECASE)
        # PyTorch's own flash kernel uses nothing of Blackwell, so there it prefers cuDNN's.
        is_cudnn = is_cudnn or (kernel == "sdpa" and rated_device(row["device"]).architecture.startswith("sm10"))
        is_unfused = re.search("unfused|eager|math", kernel)
        trainer = replace(trainer, attention_kernel="unfused" if is_unfused else "cudnn" if is_cudnn else "flash")
    is_megatron = "Megatron" in framework
    return replace(
        trainer,
        compiled=bool(row.get("compile")),
        fused_loss=trainer.fused_loss or "fused cross" in fused or (bool(row.get("compile")) and "chunk" in fused),
        fp8=bool(re.search("fp[48]", precision.get("matmul") or "")),
        overlap_data=trainer.overlap_data if overlap.get("dp") is None else overlap["dp"],
        overlap_tensor=bool(overlap.get("tp", "NeMo" in framework and "FSDP" not in framework)),
        context_exchange="all-to-all" if "all-to-all" in (row.get("notes") or "") and is_megatron else "ring",
        half_reduction=precision.get("gradient_reduction") in ("bf16", "fp16"),
        offload_activations="offload" in (row.get("checkpointing_detail") or ""),
        optimizer_in_backward="inside backward" in (row.get("optimizer") or ""),
    )


def precision_of(row):
    given = row.get("precision") or {}
    half = "bfloat16" if has_dtype(rated_device(row["device"]), "bfloat16") else "float16"
    weights = DTYPES.get(given.get("weights"), half)
    if weights == "float32" and given.get("matmul") not in ("fp32", "tf32"):
        return Precision(weights, "", autocast=DTYPES.get(given.get("matmul"), half))
    return Precision(weights, "", has_master=weights != "float32" and given.get("master_weights") != "none")


def optimizer_of(row):
    name = (row.get("optimizer") or "").lower()
    return "adamw8bit" if re.search("8.?bit", name) else "sgd" if "sgd" in name else "adamw-fused"


def model_of(row):
    """The config, and the keywords that say what is trained."""
    config, lora = dict(row["model"]["config"]), row.get("lora") or {}
    if config["model_type"] == "gpt2":  # It stands for a trainer's own GPT, whose GELU is one kernel.
        config = {"activation_function": "gelu", "architectures": ["GPT2LMHeadModel"]} | config
        config["n_positions"] = max(config.get("n_positions", 0), row["seq"])
    options = {"seq": row["seq"], "chunked_loss": "chunk" in (row.get("fused_kernels") or "")}
    if lora:
        options |= {
            "lora": lora["rank"],
            "lora_targets": lora.get("targets"),
            "quantize": lora.get("base_quantization"),
        }
    return config, options


@cache
def work_of(description):
    config, options, is_fused, device, precision = json.loads(description)
    with target_of(config) as target:
        return record(target, is_fused, backward=True, hardware=rated_device(device), precision=precision, **options)


def checkpointing_of(row):
    """ "Selective" has three meanings, and a row's detail or else its framework says which."""
    how, detail = row.get("checkpointing") or "none", row.get("checkpointing_detail") or ""
    if how != "selective":
        return {"checkpointing": how if how in ("none", "full") else "full"}
    if not re.search("operator|attention", detail) and re.search("layer|block|fraction", detail):
        return {"checkpointing": "full", "checkpointed_share": min(share_in(detail), 1.0)}
    is_of_attention = "operator" not in detail and re.search("Megatron|NeMo|core", f"{row.get('framework')} {detail}")
    return {"checkpointing": "attention" if is_of_attention else "selective"}


def share_in(text):
    """Of the layers. Half, if it names none."""
    if fraction := re.search(r"(\d+) ?(?:/|of(?: the| every)?|in) ?(\d+)", text):
        return int(fraction[1]) / int(fraction[2])
    if number := re.search(r"(\d+) ?%|\b0\.\d+", text):
        return int(number[1]) / 100 if number[1] else float(number[0])
    parts = next((parts for word, parts in {"third": 3, "quarter": 4, "fourth": 4}.items() if word in text), 2)
    return (2 if "two" in text else 3 if "three" in text else 1) / parts


def layout_of(row, blocks):
    tp, pp, cp, ep = (row.get(name) or 1 for name in ("tp", "pp", "cp", "ep"))
    dp, sharding = row["gpus"] // (tp * pp * cp), row.get("sharding") or "ddp"
    is_interleaved = "interleaved" in (row.get("pp_schedule") or "")
    # Unless it is stated, a hybrid group is one node.
    replicas = max(row["gpus"] // pp // (row.get("gpus_per_node") or 8), 1) if sharding == "hsdp" else 1
    is_apart = row.get("sequence_parallel")
    return Layout(
        dp=dp,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        vpp=max(min(row.get("vpp") or 1 + is_interleaved, blocks // pp), 1) if pp > 1 else 1,
        sharding=sharding,
        replicas=replicas,
        micro_batch=row.get("micro_batch") or 1,
        sequence_parallel=tp > 1 and (is_apart is None or is_apart),
        **checkpointing_of(row),
    )


def predict(row, changed=None):
    trainer, (config, options) = trainer_of(row), model_of(row)

    def work_in(precision):
        return work_of(json.dumps([config, options, trainer.attention_kernel != "unfused", row["device"], precision]))

    model_for = models_of(work_in, trainer, precision_of(row), optimizer_of(row), times_for(row, changed))
    model = model_for(row.get("sharding") or "ddp")
    layout = layout_of(row, len(model.work.blocks))
    batch = row.get("global_batch") or layout.dp * layout.micro_batch
    if not row.get("micro_batch"):  # As many micro-batches as stages, or more if those do not fit.
        sizes = [each for each in divisors(max(batch // layout.dp, 1)) if each * layout.pp <= batch // layout.dp]
        sizes = [each for each in sizes if fits(model, replace(layout, micro_batch=each), batch)]
        layout = replace(layout, micro_batch=max(sizes, default=1))
    samples = layout.dp * layout.micro_batch
    whole = max(round(batch / samples), 1) * samples  # A last micro-batch may be smaller than the others.
    found = forecast(model, layout, whole)
    return Prediction(
        found.seconds * batch / whole, found.peak_bytes / GIB, found.reserved_bytes / GIB, found.errors.kind
    )
