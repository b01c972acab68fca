"""What is known of a run before it starts, read from ComfyUI's objects."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import median_low
from typing import Any, Self

import comfy.model_sampling
from torch import Tensor

from ...dcw_core import Conditions, Sampler
from ...dcw_core.dry_run import SamplerProfile, profile_sampler
from ..hook.samplers import get_display_name, get_sampler_options, round_last_sigma
from .dry_run import create_dry_run_sampler
from .workflow import ModelFiles, find_model_files


@dataclass(frozen=True)
class SamplingContext:
    """The GUIDER, SAMPLER and SIGMAS of one run."""

    guider: Any
    sampler: Any
    sigmas: list[float]
    conditions: Conditions

    @classmethod
    def from_run(cls, guider: Any, sampler: Any, sigmas: Tensor, noise: Any = None) -> Self:
        """`noise` is the run's initial noise. A later stage, unlike img2img, has zeros."""
        values = sigmas.float().tolist()
        if values and get_display_name(sampler).startswith(("uni_pc", "sa_solver")):
            values[-1] = round_last_sigma(values[-1])  # As their adapter does.
        resumes = isinstance(noise, Tensor) and not noise.any()
        conditions = read_conditions(guider.model_patcher, read_guidance(guider), resumes)
        return cls(guider, sampler, values, conditions)

    def select_sigmas(self, indices: Iterable[int]) -> Self:
        return replace(self, sigmas=[self.sigmas[index] for index in indices])

    def profile_sampler(self) -> SamplerProfile:
        """Dry-run the sampler once. Raise RehearsalError if it does not step along `sigmas`."""
        return profile_sampler(self.dry_run_sampler, self.sigmas, self.conditions)

    @cached_property
    def dry_run_sampler(self) -> Sampler:
        return create_dry_run_sampler(self.guider, self.sampler)

    @property
    def model(self) -> Any:
        return self.guider.model_patcher

    @property
    def step_count(self) -> int:
        return max(0, len(self.sigmas) - 1)

    @cached_property
    def sampler_name(self) -> str:
        return get_display_name(self.sampler)

    @property
    def sampler_options(self) -> str:
        """The scalar options as text. Some nodes keep theirs in a closure."""
        options = dict(get_sampler_options(self.sampler))
        for function in filter(inspect.isfunction, list(options.values())):
            options |= {function.__name__: "on", **inspect.getclosurevars(function).nonlocals}
        scalars = sorted((k, v) for k, v in options.items() if isinstance(v, int | float | str))
        return ", ".join(f"{k} {v:g}" if type(v) is float else f"{k} {v}" for k, v in scalars)[:200]

    @property
    def sampling_classes(self) -> list[str]:
        """ComfyUI builds a model's sampling from several classes, whose names tell its kind."""
        sampling = self.model.get_model_object("model_sampling")
        return [parent.__name__ for parent in type(sampling).__mro__]

    @property
    def is_denoiser(self) -> bool:
        """Lotus, for one, maps an image to another."""
        return not any(name.startswith("IMG_TO_IMG") for name in self.sampling_classes)

    @property
    def has_step_cache(self) -> bool:
        """Whether EasyCache, LazyCache, TeaCache or MagCache is on."""
        options = self.guider.model_options.get("transformer_options", {})
        return any(key in options for key in ("easycache", "rel_l1_thresh", "magcache_thresh"))

    @cached_property
    def files(self) -> ModelFiles:
        return find_model_files(self.model)


def read_guidance(guider: Any) -> float:
    """Return the CFG scale that `guider` uses in most steps."""
    # KJNodes' scheduled guider uses CFG 1 outside this interval.
    if getattr(guider, "end_percent", 1) - getattr(guider, "start_percent", 0) < 0.5:
        return 1.0
    # Guiders with several scales have cfg1, video_cfg and the like. Each may be a list, by step.
    values = [value for name, value in vars(guider).items() if "cfg" in name]
    scales = [median_low(v) if isinstance(v, list | tuple) and v else v for v in values]
    return max((scale for scale in scales if type(scale) in (int, float)), default=1.0)


def read_conditions(model: Any, guidance: float = 1.0, resumes: bool = False) -> Conditions:
    """`model` is a ModelPatcher. `guidance` and `resumes` are as in `Conditions`."""
    sampling = model.get_model_object("model_sampling")
    flow = isinstance(sampling, comfy.model_sampling.CONST)
    architecture = type(model.model.model_config).__name__
    latent_format = type(model.get_model_object("latent_format")).__name__
    return Conditions(
        sigma_max=float(sampling.sigma_max),
        sigma_min=max(float(sampling.sigma_min), 1e-4),
        flow=flow,
        guidance=float(guidance),
        noise_scale=float(getattr(sampling, "noise_scale", 1.0)),
        resumes=resumes,
        family=f"{architecture} ({latent_format} latents, {'flow' if flow else 'diffusion'})",
        percent_to_sigma=cache(lambda percent: float(sampling.percent_to_sigma(percent))),
    )
