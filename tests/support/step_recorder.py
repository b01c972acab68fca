"""A handler for the hook that needs no schedule, and records the steps."""

from typing import Any

from torch import Tensor

from devtools.comfyui import import_package_module

from .oracle import get_varying_weights


class StepRecorder:
    """Corrects every step, the last too, as the oracle's `HistoryCorrection` does.

    `steps` holds the latest run's (σ, σ') for each step, and `run_result` the hook's result.
    """

    def __call__(self, run: Any, *, is_dry_run: bool = False) -> Tensor:
        core = import_package_module("dcw_core.correction")
        self._corrector = core.FixedWeightCorrector(
            lambda *step: core.Weights(get_varying_weights(*step)),
            sigmas=run.sigmas.float().tolist(),
        )
        self.applied_weights = self._corrector.applied_weights
        self._sigma: float | None = None
        self.steps: list[tuple[float, float]] = []
        self.run_result = run.sample(self, is_dry_run=is_dry_run)
        assert self._sigma is None or self.run_result.was_overridden, "A step never ended."
        result: Tensor = self.run_result.x
        return result

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        # A second call, without `x`, replaces the prediction after the state was resized.
        assert (self._sigma is None) == (x is not None), "A step began twice."
        self._sigma = sigma
        self._corrector.begin(denoised, sigma)

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None) -> Tensor:
        assert self._sigma is not None, "A step ended twice."
        self.steps.append((self._sigma, sigma_next))
        self._sigma = None
        corrected: Tensor = self._corrector.end(x, sigma_next)
        return corrected

    def get_counts(self) -> tuple[int, int, bool]:
        result = self.run_result
        return result.step_count, result.corrected_step_count, result.was_overridden

    def attach_to(self, model: Any) -> Any:
        return import_package_module("nodes.hook").patch_model(model, self)
