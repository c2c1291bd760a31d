"""Architectures from diffusers, shrunk to a few narrow blocks."""

from functools import partial

import torch

_UNET = {"block_out_channels": (32, 32), "layers_per_block": 1}
_TRANSFORMER = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
_ENCODERS = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}

IMAGE, VIDEO, TEXT = (1, 4, 8, 8), (1, 4, 2, 8, 8), (1, 6, 32)

# name: (configuration, inputs). A tuple is the shape of a random input, and a list holds an input's values.
_MODELS = {
    "UNet2DModel": (
        {
            **_UNET,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {"sample": (1, 3, 8, 8), "timestep": [1]},
    ),
    "UNet2DConditionModel": (
        {
            **_UNET,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 32,
        },
        {"sample": IMAGE, "timestep": [1], "encoder_hidden_states": TEXT},
    ),
    "UNet3DConditionModel": (
        {
            **_UNET,
            "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
            "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
            "cross_attention_dim": 32,
            "attention_head_dim": 8,
        },
        {"sample": VIDEO, "timestep": [1], "encoder_hidden_states": TEXT},
    ),
    "ControlNetModel": (
        {
            **_UNET,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "cross_attention_dim": 32,
            "conditioning_embedding_out_channels": (8, 16),
        },
        {"sample": IMAGE, "timestep": [1], "encoder_hidden_states": TEXT, "controlnet_cond": (1, 3, 16, 16)},
    ),
    "AutoencoderKL": ({**_UNET, **_ENCODERS}, {"sample": (1, 3, 16, 16), "sample_posterior": True}),
    "VQModel": ({**_UNET, **_ENCODERS}, {"sample": (1, 3, 16, 16)}),
    "AutoencoderTiny": ({}, {"sample": (1, 3, 16, 16)}),
    "AutoencoderKLWan": ({"base_dim": 8, "num_res_blocks": 1}, {"sample": (1, 3, 5, 16, 16)}),
    "AutoencoderOobleck": (
        {
            "encoder_hidden_size": 8,
            "decoder_channels": 8,
            "decoder_input_channels": 4,
            "downsampling_ratios": [2, 4],
            "channel_multiples": [1, 2],
        },
        {"sample": (1, 2, 64)},
    ),
    "DiTTransformer2DModel": (
        {**_TRANSFORMER, "sample_size": 8},
        {"hidden_states": IMAGE, "timestep": [1], "class_labels": [1]},
    ),
    "PixArtTransformer2DModel": (
        {**_TRANSFORMER, "sample_size": 8, "cross_attention_dim": 32},
        {"hidden_states": IMAGE, "timestep": [1], "encoder_hidden_states": TEXT},
    ),
    "SD3Transformer2DModel": (
        {**_TRANSFORMER, "joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32},
        {"hidden_states": IMAGE, "timestep": [1], "encoder_hidden_states": TEXT, "pooled_projections": (1, 32)},
    ),
    "FluxTransformer2DModel": (
        {
            **_TRANSFORMER,
            "num_single_layers": 1,
            "joint_attention_dim": 32,
            "pooled_projection_dim": 32,
            "axes_dims_rope": (4, 4, 8),
        },
        {
            "hidden_states": (1, 16, 4),
            "timestep": [1],
            "encoder_hidden_states": TEXT,
            "pooled_projections": (1, 32),
            "img_ids": (16, 3),
            "txt_ids": (6, 3),
        },
    ),
    "SanaTransformer2DModel": (
        {
            **_TRANSFORMER,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 16,
            "cross_attention_dim": 32,
            "caption_channels": 32,
        },
        {"hidden_states": IMAGE, "timestep": [1], "encoder_hidden_states": TEXT},
    ),
    "CogVideoXTransformer3DModel": (
        {
            **_TRANSFORMER,
            "text_embed_dim": 32,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 6,
        },
        {"hidden_states": (1, 2, 4, 8, 8), "timestep": [1], "encoder_hidden_states": TEXT},
    ),
    "WanTransformer3DModel": (
        {**_TRANSFORMER, "text_dim": 32, "ffn_dim": 32},
        {"hidden_states": VIDEO, "timestep": [1], "encoder_hidden_states": TEXT},
    ),
}


def _input(given):
    if isinstance(given, tuple):
        return torch.rand(given)
    return torch.tensor(given) if isinstance(given, list) else given


def _build(name):
    import diffusers

    configuration, inputs = _MODELS[name]
    return getattr(diffusers, name)(**configuration), {key: _input(given) for key, given in inputs.items()}


DIFFUSERS = {name: partial(_build, name) for name in _MODELS}
