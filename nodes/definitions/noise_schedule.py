"""SIGMAS from the classic noise schedules."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from comfy_api.latest import io, ui

from ...dcw_core import Conditions, noise_levels
from ...dcw_core import noise_schedules as curves
from ...dcw_core.validation import validate_choice
from ..plots import charts
from ..runtime.context import read_conditions
from ..status import Status
from .inputs import CATEGORY, create_status_fields, validate_sockets

# For each kind: its function, whose parameters are inputs of the node; the advice for more noise at
# the start; and that for less at the end.
_KINDS: dict[str, tuple[Callable[..., list[float]], str, str]] = {
    "linear": (
        curves.compute_linear_log_snrs,
        "Raise beta_end, or keep timesteps at 1000",
        "Lower beta_start",
    ),
    "cosine": (curves.compute_cosine_log_snrs, "Raise timesteps", "Lower cosine_offset"),
    "log_snr": (curves.compute_log_snr_line, "Lower log_snr_min", "Raise log_snr_max"),
}
# A schedule that starts at this log-SNR or below is meant to start from pure noise. Stable
# Diffusion's own starts at -5.4.
_FULL_NOISE_LOG_SNR = -5.0
_BETA = {"min": 0.00001, "max": 0.999, "step": 0.00001, "round": 0.00001}
_OFFSET = {"min": 0.0, "max": 1.0, "step": 0.001, "round": 0.001}
_LOG_SNR = {"min": -40.0, "max": 40.0, "step": 0.1, "round": 0.1}
_FLOAT_INPUTS = (
    ("beta_start", 0.0001, _BETA, "linear: first β. DDPM's is 0.0001; try 0.0001 to 0.001."),
    ("beta_end", 0.02, _BETA, "linear: last β. DDPM's is 0.02; try 0.01 to 0.02."),
    ("cosine_offset", 0.008, _OFFSET, "cosine: usually 0.008; try 0 to 0.1."),
    ("log_snr_max", 7.0, _LOG_SNR, "log_snr: the clean end. Usually 7; try 4 to 10."),
    ("log_snr_min", -6.0, _LOG_SNR, "log_snr: the noisy end. Usually -6; try -8 to -5."),
)


class DCWNoiseSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWNoiseSchedule",
            display_name="DCW Noise Schedule",
            category=f"{CATEGORY}/schedules",
            description="Sigmas from a linear-β, cosine or straight log-SNR schedule, in the "
            "model's own convention and within its range, with a plot.",
            inputs=[
                io.Model.Input("model", tooltip="Sets the sigmas' convention and range."),
                io.Combo.Input(
                    "kind",
                    options=list(_KINDS),
                    tooltip="linear, the default, has most steps at high noise; cosine in the "
                    "middle; log_snr spreads evenly. Each reads only its own settings.",
                ),
                io.Int.Input(
                    "steps",
                    default=10,
                    min=1,
                    max=curves.MAX_TIMESTEPS,
                    tooltip="Sampling steps. Usually 10; try 10 to 50.",
                ),
                *(
                    io.Float.Input(name, default=default, tooltip=tooltip, **limits)
                    for name, default, limits, tooltip in _FLOAT_INPUTS
                ),
                io.Int.Input(
                    "timesteps",
                    default=1000,
                    min=2,
                    max=curves.MAX_TIMESTEPS,
                    tooltip="linear and cosine: the length of the chain that the steps are picked "
                    "from. Usually 1000; try 100 to 4000.",
                ),
            ],
            outputs=[
                io.Sigmas.Output(tooltip="For SamplerCustom or SamplerCustomAdvanced."),
                io.Image.Output(display_name="plot", tooltip="ᾱ and log-SNR at each step."),
            ],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, model: Any, kind: str, steps: int, **settings: Any) -> Any:
        validate_choice("kind", kind, tuple(_KINDS))
        compute_curve, *advice = _KINDS[kind]
        curve = compute_curve(*map(settings.get, inspect.signature(compute_curve).parameters))
        sigmas, log_snrs, status = _compute_sigmas(read_conditions(model), curve, steps, advice)
        Status.from_node(cls).show(status)
        alpha_bars = [noise_levels.alpha_bar_from_log_snr(value) for value in log_snrs]
        panels = [
            charts.Panel("ᾱ, the signal's fraction", {"": alpha_bars}),
            charts.Panel("log-SNR", {"": log_snrs}, min_axis_limit=1),
        ]
        image = charts.draw_chart(f"{kind} noise schedule", "", panels)
        preview = ui.PreviewImage(image, cls=cls)
        return io.NodeOutput(torch.tensor([*sigmas, 0.0]), image, ui=preview)


def _compute_sigmas(
    conditions: Conditions, curve: list[float], steps: int, advice: list[str]
) -> tuple[list[float], list[float], str]:
    """Return each step's σ in the model's convention, each step's log-SNR, and the status."""
    sigma_max, (more_noise_advice, less_noise_advice) = conditions.sigma_max, advice
    ratios = map(conditions.get_noise_ratio, (sigma_max, conditions.sigma_min))
    min_log_snr, max_log_snr = map(noise_levels.log_snr_from_sigma, ratios)
    if curve[-1] >= max_log_snr:
        raise ValueError(f"This schedule is below the model's noise range. {more_noise_advice}.")
    if curve[0] <= min_log_snr:
        raise ValueError(f"This schedule is above the model's noise range. {less_noise_advice}.")
    log_snrs = curves.resample_log_snrs(curve, steps, min_log_snr, max_log_snr)
    sigmas = [conditions.get_sigma_at_ratio(noise_levels.sigma_from_log_snr(v)) for v in log_snrs]
    warning = ""
    if curve[-1] <= max(min_log_snr, _FULL_NOISE_LOG_SNR):
        # Below sigma_max, the model reads the empty latent as a faint grey image.
        sigmas[0] = sigma_max
        # A flow model's full noise has no finite log-SNR to plot.
        log_snrs[0] = min_log_snr if math.isfinite(min_log_snr) else log_snrs[0]
    else:
        warning = (
            f"\nThat is below the model's full noise ({sigma_max:.3g}), so an empty latent will "
            f"come out grey. {more_noise_advice}, unless you start from an image."
        )
    return sigmas, log_snrs, f"Sigmas from {sigmas[0]:.3g} down to {sigmas[-1]:.2g}.{warning}"


NODES = (DCWNoiseSchedule,)
