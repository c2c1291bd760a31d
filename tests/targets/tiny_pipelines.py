"""Real diffusers pipelines, with real tokenizers and a few thousand random weights."""

import diffusers
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH = 16
WORDS = {"[pad]": 0, "[unknown]": 1, "a": 2, "cat": 3}


def tokenizer(length=11):
    words = Tokenizer(models.WordLevel(WORDS, unk_token="[unknown]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=length, pad_token="[pad]", unk_token="[unknown]"
    )


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "projection_dim": WIDTH, "vocab_size": 8}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def t5():
    config = transformers.T5Config(d_model=2 * WIDTH, d_ff=24, d_kv=8, num_heads=2, num_layers=1, vocab_size=8)
    return transformers.T5EncoderModel(config)


def vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        shift_factor=0.1,
    )


def unet(**more):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **more,
    )


BLOCKS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}


def stable_diffusion():
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    return diffusers.StableDiffusionPipeline(
        vae(), clip(), tokenizer(), unet(cross_attention_dim=WIDTH), scheduler, None, None, None, False
    )


def sdxl():
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + WIDTH}
    denoiser = unet(cross_attention_dim=2 * WIDTH, addition_embed_type="text_time", **added)
    encoders = clip(), clip(transformers.CLIPTextModelWithProjection)
    scheduler = diffusers.HeunDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(vae(), *encoders, tokenizer(), tokenizer(), denoiser, scheduler)


def dit():
    denoiser = diffusers.DiTTransformer2DModel(**BLOCKS, out_channels=8, sample_size=8)
    return diffusers.DiTPipeline(denoiser, vae(), diffusers.DDIMScheduler())


def pixart():
    sizes = {"out_channels": 8, "sample_size": 32, "cross_attention_dim": 16, "caption_channels": 2 * WIDTH}
    denoiser = diffusers.PixArtTransformer2DModel(**BLOCKS, **sizes)
    return diffusers.PixArtSigmaPipeline(tokenizer(), t5(), vae(), denoiser, diffusers.DPMSolverMultistepScheduler())


def flux():
    text = {"joint_attention_dim": 2 * WIDTH, "pooled_projection_dim": WIDTH}
    denoiser = diffusers.FluxTransformer2DModel(
        **BLOCKS, **text, in_channels=16, num_single_layers=1, axes_dims_rope=(2, 2, 4), guidance_embeds=True
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae(), clip(), tokenizer(), t5(), tokenizer(), denoiser)


def sd3():
    text = {"joint_attention_dim": 2 * WIDTH, "pooled_projection_dim": 2 * WIDTH, "caption_projection_dim": 16}
    denoiser = diffusers.SD3Transformer2DModel(**BLOCKS, **text, sample_size=8, in_channels=4, out_channels=4)
    first, second = (clip(transformers.CLIPTextModelWithProjection) for _ in range(2))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(
        denoiser, scheduler, vae(), first, tokenizer(), second, tokenizer(), t5(), tokenizer()
    )


def ddpm():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    denoiser = diffusers.UNet2DModel(sample_size=8, block_out_channels=(8, 8), norm_num_groups=4, **blocks)
    return diffusers.DDPMPipeline(denoiser, diffusers.DDPMScheduler())
