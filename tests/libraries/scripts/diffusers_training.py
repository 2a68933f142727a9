"""Training a denoising U-Net from diffusers, with a moving average of its weights."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

unet = UNet2DModel(
    sample_size=64,
    layers_per_block=1,
    block_out_channels=(128, 256, 512),
    down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    attention_head_dim=64,
).cuda()
average = EMAModel(unet.parameters(), foreach=True)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-4)
for _ in range(25):
    images = torch.randn(64, 3, 64, 64, device="cuda")
    noise = torch.randn_like(images)
    times = torch.randint(1000, (64,), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        guess = unet(scheduler.add_noise(images, noise, times), times).sample
    torch.nn.functional.mse_loss(guess.float(), noise).backward()
    optimizer.step()
    optimizer.zero_grad()
    average.step(unet.parameters())
unet.save_pretrained("out")
