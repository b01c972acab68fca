"""Samples runs and their reference solutions through ComfyUI's nodes, with every result cached."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devtools.comfyui import execute_node
from devtools.runs import sample_latent

from .environment import Environment
from .models import load_model
from .patches import PATCHES, STEP_CACHES, GuiderInputs
from .reference import ReferenceGrid, estimate_noise_injections, solve_reference
from .run_config import EMBEDDED_SUFFIX, Correction, Patch, RunConfig


class RunResult(NamedTuple):
    """`sigmas` are those that were sampled, and `status` is what the DCW node reported."""

    samples: Tensor
    call_count: int
    sigmas: list[float]
    status: str

    @property
    def is_skipped(self) -> bool:
        # Release 0.2.0 has the second prefix.
        return self.status.startswith(("Skipped", "Left alone"))


def sample_run(config: RunConfig, environment: Environment) -> RunResult:
    """Only the cache key of a run with DCW depends on the package and its weights."""
    if config.correction is None:
        config = config.baseline
    package_hash = environment.package_hash if config.correction else None
    key = "run", _get_key(config, environment), package_hash
    return RunResult(*environment.cache.get_or_compute(key, lambda: _sample(config, environment)))


def sample_reference(
    config: RunConfig, sigmas: Sequence[float], environment: Environment, call_count: int
) -> Tensor:
    """The reference solution on `sigmas`, which end at 0, in about `call_count` model calls.

    A stochastic run's reference follows the noise that its sampler injects on those sigmas.
    """
    config = replace(config.baseline, scheduler="simple", steps=0)
    if config.patch.name in STEP_CACHES:
        config = replace(config, patch=Patch())
    if not config.is_stochastic:
        config, sigmas = replace(config, sampler="euler"), [sigmas[0], 0.0]
    key = "reference", _get_key(config, environment), list(sigmas), call_count
    return environment.cache.get_or_compute(
        key, lambda: _solve(config, sigmas, environment, call_count)
    )


def _get_key(config: RunConfig, environment: Environment) -> object:
    model = load_model(config.model, environment.model_directory)
    return config, model.version, environment.comfyui_version


def _sample(config: RunConfig, environment: Environment) -> tuple[Tensor, int, list[float], str]:
    inputs, sigmas_by_call = _create_inputs(config, environment), []

    def record_call(executor: Callable[..., Tensor], *args: Any) -> Tensor:
        sigmas_by_call.append(args[2]["transformer_options"]["sample_sigmas"].tolist())
        return executor(*args)

    # Added after LazyCache's wrapper, it runs inside that one and does not count reused steps.
    model = inputs.model.clone()
    model.add_wrapper_with_key("predict_noise", "benchmark", record_call)
    options = {"scheduler": config.scheduler, "steps": config.steps, "denoise": config.denoise}
    sigmas = execute_node("BasicScheduler", model=model, **options)
    inputs = replace(inputs, model=_apply_correction(model, config.correction))
    with _capture_status() as records:
        samples = _run_sampler(config, inputs, config.sampler, sigmas, environment)
    status = " ".join(record.getMessage().removeprefix("DCW: ") for record in records)
    # Some samplers overwrite the last sigma of the tensor that they are given.
    return samples, len(sigmas_by_call), [*sigmas_by_call[0][:-1], float(sigmas[-1])], status


def _solve(
    config: RunConfig, sigmas: Sequence[float], environment: Environment, call_count: int
) -> Tensor:
    import comfy.model_sampling
    import comfy.samplers

    inputs = _create_inputs(config, environment)
    sampling = inputs.model.get_model_object("model_sampling")
    knots = sorted({*sigmas[:-1], min(float(sampling.sigma_min), sigmas[-2])}, reverse=True)
    switch_sigmas = [float(sampling.percent_to_sigma(value)) for value in inputs.switch_percents]
    is_flow = isinstance(sampling, comfy.model_sampling.CONST)
    grid = ReferenceGrid.from_sigmas(knots, switch_sigmas, is_flow, call_count)

    def solve(model: Any, x: Tensor, _: Tensor, extra_args: dict[str, Any], **__: Any) -> Tensor:
        def denoise(state: Tensor, sigma: float) -> Any:
            return model(state, state.new_full([len(state)], sigma), **extra_args)

        if not config.is_stochastic:
            return solve_reference(denoise, x, grid)
        noises = _record_noises(config.sampler, model, x, sigmas, extra_args)
        return solve_reference(denoise, x, grid, estimate_noise_injections(noises))

    # Hook keyframes read the run's sigmas.
    published_sigmas = torch.tensor([*grid.sigmas, 0.0])
    sampler = comfy.samplers.KSAMPLER(solve)
    return _run_sampler(config, inputs, sampler, published_sigmas, environment)


def _record_noises(
    sampler_name: str, model: Any, x: Tensor, sigmas: Sequence[float], extra_args: dict[str, Any]
) -> list[Tensor]:
    """`x / σ` at each distinct positive sigma, when the sampler's model predicts 0."""
    noises = {}

    def predict_zero(state: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.zeros_like(state)

    def record_state(step: dict[str, Any]) -> None:
        noises[sigmas[step["i"]]] = step["x"] / sigmas[step["i"]]

    predict_zero.inner_model = model.inner_model  # type: ignore[attr-defined]
    sampler = execute_node("KSamplerSelect", sampler_name=sampler_name)
    options = {"extra_args": dict(extra_args), "callback": record_state, "disable": True}
    sampler.sampler_function(
        predict_zero, x.clone(), x.new_tensor(sigmas), **options, **sampler.extra_options
    )
    return list(noises.values())


def _create_inputs(config: RunConfig, environment: Environment) -> GuiderInputs:
    from devtools.latent_models.comfy_models import create_label_conditioning

    model = load_model(config.model, environment.model_directory)
    positive = model.create_prompt(config.image_count, config.seed)
    if config.model.endswith(EMBEDDED_SUFFIX):
        positive[0][1]["guidance"] = config.guidance
    inputs = GuiderInputs(model.patcher, positive, create_label_conditioning([0]))
    return PATCHES[config.patch.name](inputs, config, model)


def _apply_correction(model: Any, correction: Correction | None) -> Any:
    if correction is None:
        return model
    inputs = {"model": model, "model_kind": correction.model_kind}
    if correction.kind == "accelerate":
        return execute_node("DCWAccelerate", speedup=correction.speedup, **inputs)
    if correction.kind == "adaptive":
        inputs["schedule"] = execute_node("DCWScheduleVariance")
    return execute_node("DCWApply", **inputs)


def _run_sampler(
    config: RunConfig, inputs: GuiderInputs, sampler: Any, sigmas: Tensor, environment: Environment
) -> Tensor:
    from comfy.model_management import load_models_gpu

    latent = {"samples": _get_initial_latent(config, environment)}
    cfg = 1.0 if config.model.endswith(EMBEDDED_SUFFIX) else config.guidance
    prompts = inputs.positive, inputs.negative
    try:
        samples: Tensor = sample_latent(
            inputs.model, latent, sampler, sigmas, cfg=cfg, prompts=prompts, seed=config.seed
        )
    finally:
        # If the loaded clone is freed with its parent, ComfyUI takes that for a memory leak and
        # runs a full garbage collection before every later run.
        load_models_gpu([load_model(config.model, environment.model_directory).patcher])
    return samples.cpu()


def _get_initial_latent(config: RunConfig, environment: Environment) -> Tensor:
    """Zeros or, for img2img, samples of the model from another seed."""
    if config.denoise < 1:
        source = RunConfig(config.model, 3.0, 1, config.image_count, "dpmpp_2m", steps=12)
        return sample_run(source, environment).samples
    shape = load_model(config.model, environment.model_directory).latent_shape
    return torch.zeros(config.image_count, *shape)


@contextmanager
def _capture_status() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("dcw-sampling"), BufferingHandler(capacity=1000)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
