"""Small class-conditional diffusion models in the latent space of FLUX.2's autoencoder.

Their weights are not in the repository: `train.py` produces them. Only `comfy_models.py` imports
ComfyUI.
"""
