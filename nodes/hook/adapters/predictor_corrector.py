"""uni_pc and sa_solver, which pass the model only a prediction of their state.

Their updates are linear in the state. So the corrections are kept beside it, as an offset that
decays as the state would, and the model and the result get the sampler's value plus that offset.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from comfy.k_diffusion.sampling import sigma_to_half_log_snr
from torch import Tensor

from ..call_stack import CallSite
from ..samplers import get_sampler_options, round_last_sigma
from ..step_tracker import OpenStep, StepTracker
from .base import StepReport
from .model_input import ModelInputAdapter

CHAINED_REASON = "it runs uni_pc or sa_solver as one of several segments"


def _is_uni_pc(site: CallSite) -> bool:
    return site.code.co_filename.endswith("uni_pc.py")


class PredictorCorrectorAdapter(ModelInputAdapter):
    def __init__(self, tracker: StepTracker, site: CallSite, model_sampling: Any) -> None:
        super().__init__(tracker, site, reports_after_calls=_is_uni_pc(site))
        self._model_sampling = model_sampling
        # The last model input as corrected and as the sampler holds it, or their difference.
        self._inputs: tuple[Tensor, Tensor] | None = None
        self._offset: Tensor | None = None
        self._get_tau: Callable[[Tensor], Any] = lambda _: 0.0
        if not _is_uni_pc(site):  # By default sa_solver injects noise in mid-run.
            start, end = (float(model_sampling.percent_to_sigma(at)) for at in (0.2, 0.8))
            tau_function = get_sampler_options(tracker.sampler).get("tau_func")
            self._get_tau = tau_function or (lambda sigma: end <= float(sigma) <= start)

    @staticmethod
    def is_needed_for(site: CallSite) -> bool:
        return _is_uni_pc(site) or site.code.co_name == "sample_sa_solver"

    def prepare_input(self, x: Tensor, sigma: Tensor, call_stack: list[CallSite]) -> Tensor:
        if self.starts_step(call_stack):
            corrected = self._end_step(x, self.tracker.get_next_sigma(sigma))
        else:
            corrected = self._add_offset(x, 1.0)
        self._inputs = None if corrected is x else (corrected, x)
        return corrected

    def finish_call(self) -> None:
        """The offset is formed only now, which saves a latent's memory while the model runs."""
        if self._inputs is not None:
            self._offset, self._inputs = torch.sub(*self._inputs), None

    def handle_report(self, step: OpenStep, report: StepReport) -> None:
        if not step.is_reported and report["i"] != self.tracker.step_count:
            self.tracker.reject_sampler(CHAINED_REASON)
        super().handle_report(step, report)

    def finish_run(self, result: Tensor) -> Tensor:
        return self._end_step(result, round_last_sigma(self.tracker.sigma_tracker.sigmas[-1]))

    def _end_step(self, x: Tensor, sigma_next: float) -> Tensor:
        return self.tracker.end_step(self._add_offset(x, self._get_decay(sigma_next)), sigma_next)

    def _add_offset(self, x: Tensor, factor: float) -> Tensor:
        offset, self._offset = self._offset, None
        return x if offset is None or factor == 0 else torch.add(x, offset, alpha=factor)

    def _get_decay(self, sigma_next: float) -> float:
        """The factor on the state in the open step's update."""
        if sigma_next == 0:
            return 0.0
        sigmas = torch.tensor([self.tracker.sigma, sigma_next])
        decay = sigma_next / self.tracker.sigma
        if tau := float(self._get_tau(sigmas[1])):
            log_snr, log_snr_next = sigma_to_half_log_snr(sigmas, self._model_sampling)
            decay *= math.exp(tau**2 * float(log_snr - log_snr_next))
        return decay
