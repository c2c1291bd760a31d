"""Closed forms for the published models in `examples/configs/`: batch 1, dense attention, logits for every token."""

import json
from pathlib import Path
from types import SimpleNamespace

CONFIGS = Path(__file__).parents[2] / "examples" / "configs"

# name: (parameters, forward MACs at 4,096 tokens)
FIGURES = {
    "llama-3-8b": (8_030_261_248, 35_137_127_448_576),
    "llama-3-70b": (70_553_706_496, 306_669_254_868_992),
    "mixtral-8x7b": (46_702_792_704, 56_616_258_895_872),
    "deepseek-v3": (671_026_404_352, 191_933_230_088_192),
}


class Sizes:
    """The matrix entries and vector entries of one model, from its config alone."""

    def __init__(self, name):
        c = SimpleNamespace(**json.loads((CONFIGS / name / "config.json").read_text(encoding="utf-8")))
        width, heads, layers = c.hidden_size, c.num_attention_heads, c.num_hidden_layers
        self.layers, self.vocabulary = layers, width * c.vocab_size
        self.norms = (2 * layers + 1) * width
        gated = 3 * width * c.intermediate_size
        if c.model_type == "deepseek_v3":
            plain, self.rotary, value = c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim
            query = c.q_lora_rank * (width + heads * (plain + self.rotary))
            key_value = width * (c.kv_lora_rank + self.rotary) + c.kv_lora_rank * heads * (plain + value)
            attention = query + key_value + heads * value * width
            self.per_pair = heads * (plain + self.rotary + value)
            self.norms += layers * (c.q_lora_rank + c.kv_lora_rank)
            routed_layers, experts = layers - c.first_k_dense_replace, c.n_routed_experts
            expert = 3 * width * c.moe_intermediate_size
            dense = c.first_k_dense_replace * gated + routed_layers * c.n_shared_experts * expert
        else:
            self.rotary = width // heads
            attention = 2 * width * (heads + c.num_key_value_heads) * self.rotary
            self.per_pair = 2 * width
            routed_layers, experts, expert = (layers, c.num_local_experts, gated) if "mixtral" in name else (0, 0, 0)
            dense = (layers - routed_layers) * gated
        always = layers * attention + dense + routed_layers * width * experts
        self.matrices = always + routed_layers * experts * expert
        self.active_matrices = always + routed_layers * getattr(c, "num_experts_per_tok", 0) * expert

    @property
    def params(self):
        return self.matrices + 2 * self.vocabulary + self.norms

    @property
    def active_params(self):
        return self.active_matrices + 2 * self.vocabulary + self.norms

    def macs(self, queries, keys):
        return queries * (self.active_matrices + self.vocabulary + self.layers * keys * self.per_pair)

    def rotary_slack(self, tokens):
        """Some releases of Transformers form the rotary angles with a matmul of inner size 1."""
        return tokens * self.rotary // 2
