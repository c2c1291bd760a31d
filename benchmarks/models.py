"""Models that several benchmarks share."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def tiny_llama(layers=24):
    """So small that Python, not arithmetic, sets its speed: the worst case for a profiler. Returns (model, ids)."""
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval(), torch.randint(256, (1, 8))
