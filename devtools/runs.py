"""Sampling through ComfyUI's own nodes, in one call."""

from typing import Any

import torch
from torch import Tensor

from .comfyui import execute_node, import_package_module


def create_run_inputs(
    model: Any,
    latent: dict[str, Any],
    sampler: Any = "euler",
    sigmas: Tensor | None = None,
    *,
    scheduler: str = "simple",
    steps: int = 6,
    cfg: float = 1.0,
    prompts: tuple[Any, Any] | None = None,
) -> dict[str, Any]:
    """The guider, sampler, sigmas and latent that the custom sampling nodes take."""
    from .denoisers import create_conditioning

    positive, negative = prompts or (create_conditioning(1), create_conditioning(0))
    if sigmas is None:
        sigmas = execute_node("BasicScheduler", model=model, scheduler=scheduler, steps=steps)
    if isinstance(sampler, str):
        sampler = execute_node("KSamplerSelect", sampler_name=sampler)
    guider = execute_node("CFGGuider", model=model, positive=positive, negative=negative, cfg=cfg)
    return {"guider": guider, "sampler": sampler, "sigmas": sigmas.clone(), "latent_image": latent}


def sample_latent(*args: Any, seed: int = 0, **kwargs: Any) -> Any:
    """SamplerCustomAdvanced's samples, for the arguments of `create_run_inputs`."""
    noise = execute_node("RandomNoise", noise_seed=seed)
    return execute_node("SamplerCustomAdvanced", noise=noise, **create_run_inputs(*args, **kwargs))[
        "samples"
    ]


def run_ksampler(
    model: Any, latent: dict[str, Any], node_id: str = "KSampler", **inputs: Any
) -> dict[str, Any]:
    """The latent from a KSampler-like node, by default with euler at CFG 1."""
    from .denoisers import create_conditioning

    defaults = {
        "positive": create_conditioning(1),
        "negative": create_conditioning(0),
        "cfg": 1.0,
        "steps": 6,
    }
    inputs = {**defaults, "sampler_name": "euler", "scheduler": "simple", **inputs}
    result: dict[str, Any] = execute_node(node_id, model=model, latent_image=latent, **inputs)
    return result


def apply_dcw(model: Any, **inputs: Any) -> Any:
    """DCWApply's patched model. `model_kind` defaults to "ordinary", so CFG 1 is corrected."""
    return execute_node("DCWApply", model=model, **{"model_kind": "ordinary"} | inputs)


def get_context(inputs: dict[str, Any]) -> Any:
    """The SamplingContext of the run of `create_run_inputs`."""
    context = import_package_module("nodes.runtime.context").SamplingContext
    return context.from_run(inputs["guider"], inputs["sampler"], inputs["sigmas"])


@torch.inference_mode()
def sample_reference_solution(inputs: dict[str, Any], seed: int = 0, call_count: int = 200) -> Any:
    """The reference solution of the run of `create_run_inputs`, with any noise that it injects."""
    runner = import_package_module("nodes.runtime.runner").Runner.from_inputs(
        *inputs.values(), seed
    )
    return runner.sample_reference(call_count)
