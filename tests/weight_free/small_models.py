"""Shrunken models of real architectures. Each builder returns a model with real weights, and its keyword arguments."""

import pytest
import torch

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


# Before torch 2.9 a CPU does not fuse attention with grouped queries, and so takes more memory than a GPU would.
FUSABLE = {} if torch.__version__ >= "2.9" else {"num_key_value_heads": SIZES["num_attention_heads"]}


def text(batch=2, tokens=12, padded=True):
    ids = torch.randint(3, 80, (batch, tokens), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    if padded:
        mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def causal(model_type, **changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def mixtral(experts="grouped_mm"):
    return causal("mixtral", num_local_experts=4, num_experts_per_tok=2, experts_implementation=experts)


def deepseek():
    latent = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    shape = {"first_k_dense_replace": 1, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    return causal("deepseek_v3", **latent, **routing, **shape)


def t5():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), {**text(), "labels": text(tokens=5)["input_ids"]}


def switch():
    """Its experts are modules that it looks up by a name made from a tensor."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_experts": 4}
    config = transformers.SwitchTransformersConfig(num_layers=2, num_sparse_encoder_layers=1, **sizes)
    return transformers.SwitchTransformersEncoderModel(config).eval(), text()


def llava():
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **vision},
        text_config={"model_type": "llama", **SIZES},
        image_token_index=90,
    )
    inputs = text()
    inputs["input_ids"][:, 1:5] = 90
    return transformers.LlavaForConditionalGeneration(config), {**inputs, "pixel_values": torch.randn(2, 3, 16, 16)}


def qwen2_vl():
    """Its vision tower reads the image's grid with `tolist`, `repeat_interleave` and boolean indexing."""
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        text_config={**SIZES, "rope_parameters": rope},
        image_token_id=90,
        vision_start_token_id=89,
    )
    inputs = text(batch=1, padded=False)
    inputs["input_ids"][0, 1:6] = torch.tensor([89, 90, 90, 90, 90])
    image = {"pixel_values": torch.randn(16, 3 * 2 * 2 * 2), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    kinds = {"mm_token_type_ids": (inputs["input_ids"] == 90).int()}
    return transformers.Qwen2VLForConditionalGeneration(config), {**inputs, **image, **kinds}


def unet():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    return model, {"sample": torch.randn(1, 4, 8, 8), "timestep": 10, "encoder_hidden_states": torch.randn(1, 5, 12)}


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


MODELS = {
    "dense": lambda: (causal("llama"), text()),
    "dense, no padding": lambda: (causal("llama"), text(padded=False)),
    "dense, checkpointed": lambda: (checkpointed(causal("llama")), text()),
    "dense, LoRA": lambda: (with_lora(causal("llama")), text()),
    "grouped experts": lambda: (mixtral("grouped_mm"), text()),
    "batched experts": lambda: (mixtral("batched_mm"), text()),
    "eager experts, checkpointed": lambda: (checkpointed(mixtral("eager"), reentrant=True), text()),
    "latent attention and expert groups": lambda: (deepseek(), text()),
    "sliding window": lambda: (causal("mistral", sliding_window=4), text()),
    "encoder-decoder": t5,
    "state-space": lambda: (causal("mamba", state_size=4), text(tokens=5)),
    "vision-language": llava,
    "vision-language with a grid": qwen2_vl,
    "diffusion": unet,
}
