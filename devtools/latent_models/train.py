"""Train a latent model on photographs, in fp32 on the CPU.

The measured models were each trained for 30 minutes on one core, on 4,000 photographs:
flowers-dit on Oxford Flowers-102, which Maria-Elena Nilsback and Andrew Zisserman collected and
labelled, and scenes-unet on Intel's scene classification set.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import conv2d, mse_loss

from .autoencoder import load_encoder
from .dit import TransformerBlock
from .networks import AUTOENCODER_CHANNEL_COUNT, LATENT_SIZE, SPECS, Denoiser, save_denoiser
from .unet import ResidualBlock

BATCH_SIZE = 32
LEARNING_RATE = 2.5e-3
LABEL_DROPOUT = 0.12
WARMUP_STEPS = 100
# The final fraction of the training, over which the learning rate decays linearly to 0.
DECAY_FRACTION = 0.6
# Images are encoded two latent pixels larger than the model's size, for random crops.
_IMAGE_SIZE = 8 * (LATENT_SIZE + 2)
_SD15_BETAS = torch.linspace(0.00085**0.5, 0.012**0.5, 1000).square()
_SD15_SIGMAS = torch.log1p(-_SD15_BETAS).cumsum(0).neg().expm1().sqrt()


@torch.no_grad()
def encode_dataset(
    image_directory: Path, encoder: torch.nn.Module, max_count: int
) -> tuple[Tensor, Tensor]:
    """Latents [N, 32, 18, 18] and labels [N] from 1, for .jpg files in one directory per class."""
    paths = sorted(image_directory.rglob("*.jpg"))
    if not paths:
        raise ValueError(f"{image_directory} contains no .jpg file.")
    class_names = sorted({path.parent.name for path in paths})
    latents, labels = [], []
    for path in random.sample(paths, min(max_count, len(paths))):
        with Image.open(path) as file:
            size = _IMAGE_SIZE, _IMAGE_SIZE
            pixels = np.array(ImageOps.fit(file.convert("RGB"), size, Image.Resampling.LANCZOS))
        latents.append(encoder(torch.tensor(pixels).permute(2, 0, 1).unsqueeze(0) / 255))
        labels.append(1 + class_names.index(path.parent.name))
    return torch.cat(latents), torch.tensor(labels)


def fit_latent_space(denoiser: Denoiser, latents: Tensor) -> Tensor:
    """Set the denoiser's `mean` and `basis`, and return `latents` in its unit-variance channels."""
    channels, channel_count = latents.transpose(0, 1).flatten(1), denoiser.spec.channel_count
    denoiser.mean = channels.mean(1)
    if channel_count == AUTOENCODER_CHANNEL_COUNT:
        denoiser.basis = torch.diag(channels.std(1))
    else:
        directions, variances, _ = torch.linalg.svd(channels.cov())
        denoiser.basis = directions[:, :channel_count] * variances[:channel_count].sqrt()
    projection = torch.linalg.pinv(denoiser.basis)
    return conv2d(latents, projection[:, :, None, None], -projection @ denoiser.mean)


def compute_loss(denoiser: Denoiser, clean: Tensor, labels: Tensor) -> Tensor:
    """The mean squared error of the velocity or the noise, at random noise levels."""
    count, noise = len(clean), torch.randn_like(clean)
    labels = labels.masked_fill(torch.rand(count) < LABEL_DROPOUT, 0)
    if denoiser.spec.prediction == "eps":
        sigma = _SD15_SIGMAS[torch.randint(len(_SD15_SIGMAS), [count])]
        target = noise
    else:
        # Logit-normal with mean 1. A uniform fifth covers both ends of the range.
        logit_normal = torch.sigmoid(1 + torch.randn(count))
        sigma = logit_normal.where(torch.rand(count) >= 0.2, torch.rand(count))
        target = noise - clean
    x = clean + sigma[:, None, None, None] * target
    return mse_loss(denoiser.run_network(x, sigma, labels), target)


def train_denoiser(denoiser: Denoiser, latents: Tensor, labels: Tensor, seconds: float) -> None:
    """Train for `seconds`, with Muon on the blocks' matrices and Adam on the other parameters."""
    matrices = {
        parameter: torch.nn.Parameter(parameter.detach().flatten(1))
        for block in denoiser.modules()
        if isinstance(block, TransformerBlock | ResidualBlock)
        for name, parameter in block.named_parameters()
        if name.endswith("weight")
    }
    # Muon accepts only 2-D parameters, so it updates views that share the weights' memory.
    muon = torch.optim.Muon(matrices.values(), weight_decay=0.03, adjust_lr_fn="match_rms_adamw")
    others = [parameter for parameter in denoiser.parameters() if parameter not in matrices]
    adam = torch.optim.Adam(others, betas=(0.9, 0.98))
    deadline, step = time.monotonic() + seconds, 0
    while (remaining := deadline - time.monotonic()) > 0:
        step += 1
        rate = LEARNING_RATE * min(1, step / WARMUP_STEPS)
        rate *= min(1, remaining / (DECAY_FRACTION * seconds))
        muon.param_groups[0]["lr"], adam.param_groups[0]["lr"] = rate, 0.6 * rate

        indices = torch.randint(len(latents), [BATCH_SIZE])
        clean = latents[indices]
        for dim in (2, 3):
            clean = clean.narrow(dim, random.randint(0, clean.size(dim) - LATENT_SIZE), LATENT_SIZE)
        loss = compute_loss(denoiser, clean, labels[indices])
        denoiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(denoiser.parameters(), max_norm=1.0)
        for parameter, view in matrices.items():
            view.grad = None if parameter.grad is None else parameter.grad.flatten(1)
        muon.step()
        adam.step()
        if step % 250 == 1:
            print(f"step {step}: loss {loss.item():.4f}, {remaining:.0f} s remaining", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("name", choices=SPECS)
    add("--images", type=Path, required=True, help="has one directory of .jpg files per class")
    add("--models", type=Path, required=True, help="has TAEF2's weights, and receives the model's")
    add("--image-count", type=int, default=4000)
    add("--seconds", type=float, default=1800)
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    path = options.models / f"{options.name}.safetensors"
    if path.exists():
        parser.error(f"{path} already exists")
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    denoiser, encoder = Denoiser(SPECS[options.name]), load_encoder(options.models)
    latents, labels = encode_dataset(options.images, encoder, options.image_count)
    if labels.max() > denoiser.spec.class_count:
        parser.error(f"--images: {options.name} has only {denoiser.spec.class_count} classes")
    train_denoiser(denoiser, fit_latent_space(denoiser, latents), labels, options.seconds)
    save_denoiser(denoiser, path)


if __name__ == "__main__":
    main()
