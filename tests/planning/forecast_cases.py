"""Small models and layouts that are both trained for real and forecast."""

from typing import NamedTuple

RANKS = 4

_SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 4}
_LLAMA = {"model_type": "llama", **_SIZES, "intermediate_size": 352, "vocab_size": 256}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
MODELS = {
    "llama": _LLAMA,
    "deep": _LLAMA | {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 176},
    "short": _LLAMA | {"num_hidden_layers": 2, "vocab_size": 2048},
    "tied": _LLAMA | {"num_hidden_layers": 4, "vocab_size": 2048, "tie_word_embeddings": True},
    "experts": _LLAMA | _EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 2},
}


class Case(NamedTuple):
    """With 8 tokens, weights and buffers make the peak. With 128, activations or logits do."""

    model: str
    seq: int
    precision: str = "32-true"
    micro_batches: int = 1
    lora: int | None = None
    sharding: str = "fsdp"
    replicas: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    micro_batch: int = 1
    checkpointing: str = "none"
    sequence_parallel: bool = False
    torch_native: bool = True
    """Otherwise the gradients stay in DDP's buckets, as in Megatron's buffer."""

    @property
    def dp(self):
        return RANKS // self.tp // self.pp


CASES = {
    "fsdp, weights": Case("llama", 8),
    "fsdp, mixed, accumulated, checkpointed": Case("llama", 32, "bf16-master", 2, checkpointing="full"),
    "fsdp, activations": Case("llama", 128, micro_batch=2, checkpointing="selective"),
    "fsdp, logits": Case("short", 128),
    "fsdp, tied": Case("tied", 8),
    "fsdp, lora": Case("llama", 16, "bf16-mixed", lora=8),
    "fsdp, experts": Case("experts", 32),
    "hsdp": Case("short", 8, "bf16-master", sharding="hsdp", replicas=2),
    "ddp, autocast, accumulated": Case("short", 16, "bf16-mixed", 2, sharding="ddp", torch_native=False),
    "ddp, buckets": Case("llama", 32, sharding="ddp"),
    "tp, tied, checkpointed": Case("tied", 8, sharding="ddp", tp=4, checkpointing="full"),
    "tp, experts": Case("experts", 128, sharding="ddp", tp=4),
    "tp with the sequence, fsdp": Case("short", 128, tp=2, sequence_parallel=True),
    "1f1b, tied": Case("tied", 64, micro_batches=6, sharding="ddp", pp=4),
    "1f1b, experts, fsdp": Case("experts", 32, "bf16-master", 2, pp=2),
    "interleaved": Case("deep", 64, micro_batches=8, sharding="ddp", pp=4, vpp=2),
    "ep": Case("experts", 128, ep=2),
}
