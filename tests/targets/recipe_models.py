"""Small configs for the tests of LoRA and quantization, and their sizes."""

import json

VOCABULARY, WIDTH, HIDDEN, KEYS, EXPERTS, LAYERS = 96, 128, 256, 64, 4, 2
ATTENTION = [(WIDTH, WIDTH)] * 2 + [(KEYS, WIDTH)] * 2
"""Outputs and inputs."""
MLP = [(HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN)]
LINEARS = (ATTENTION + MLP) * LAYERS
OTHERS = 2 * VOCABULARY * WIDTH + (2 * LAYERS + 1) * WIDTH
"""The embedding, the head and the norms."""


def elements(shapes):
    return sum(outputs * inputs for outputs, inputs in shapes)


def config_in(folder, model_type="llama", **changes):
    fields = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "dtype": "bfloat16"}
    fields |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    if model_type != "llama":
        fields |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **fields, **changes}))
    return f"hf:{folder}"


def notes_of(report):
    return " ".join(report.run.notes)
