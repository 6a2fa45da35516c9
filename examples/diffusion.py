"""Trains a diffusers U-Net to denoise pictures of discs, in a fifth of eager's memory."""

import diffusers
import torch
import torch.nn.functional as F

import lowtide

SIDE = 32


def discs(count: int) -> torch.Tensor:
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij"))
    centres = torch.rand(count, 2, 1, 1) - 0.5
    return ((grid - centres).norm(dim=1, keepdim=True) < 0.4) * 2.0 - 1


def main(steps: int = 12) -> None:
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    scheduler, optimizer = diffusers.DDPMScheduler(), torch.optim.AdamW(unet.parameters(), 1e-3)

    def loss_of(pictures: torch.Tensor) -> torch.Tensor:
        noise, times = torch.randn_like(pictures), torch.randint(1000, (len(pictures),))
        return F.mse_loss(unet(scheduler.add_noise(pictures, noise, times), times).sample, noise)

    step = lowtide.train_step(loss_of, memory="20%", fuse=False)
    for number in range(steps):
        loss = step(discs(16))  # It was loss = loss_of(...), and loss.backward().
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {number}: loss {loss:.3f}")
    print(step.plan)


if __name__ == "__main__":
    main()
