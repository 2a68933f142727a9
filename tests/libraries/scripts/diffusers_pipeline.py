"""One call of a latent diffusion pipeline: twenty denoising steps, and then a decoder that needs the most memory."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

unet = UNet2DConditionModel(
    sample_size=64,
    layers_per_block=1,
    block_out_channels=(320, 640),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=768,
    attention_head_dim=5,
)
vae = AutoencoderKL(
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
)
scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
pipeline.to("cuda", torch.float16).set_progress_bar_config(disable=True)
prompts = torch.randn(8, 77, 768, device="cuda", dtype=torch.float16)
images = pipeline(prompt_embeds=prompts, negative_prompt_embeds=prompts, num_inference_steps=20).images
images[0].save("picture.png")
