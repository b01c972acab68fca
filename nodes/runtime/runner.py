"""Samples the user's configuration several times, under one progress bar."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import comfy.model_management
import comfy.sample
import comfy.utils
import torch
from torch import Tensor

from ...dcw_core.calibration import reference
from ..hook import ModelProxy, Run, RunResult, wrap_sampler
from ..hook.samplers import validate_sampler
from .context import SamplingContext
from .denoiser import create_denoiser
from .dry_run import fork_random_state
from .latent_layout import adapt_latent_to_model, get_streams

# `launch(sampler, sigmas, noise_index)` samples from the noise of that index, and returns a latent.
Launch = Callable[[Any, Tensor, int], Any]
# A reference solution's model calls for each step. Fewer steps than the minimum count as that many.
REFERENCE_CALLS_PER_STEP, MIN_REFERENCE_STEPS = 3, 10


def derive_seed(seed: int, noise_index: int) -> int:
    """The seeds are far apart, since ancestral samplers also draw from the next seed up."""
    return (seed + 1_000_003 * noise_index) % 2**64


def create_launch(
    guider: Any, latent: dict[str, Any], seed: int, generate_noise: Callable[[int], Any]
) -> Launch:
    """Each run starts from the LATENT `latent`, with `generate_noise(its own seed)`."""

    def launch(sampler: Any, sigmas: Tensor, noise_index: int) -> Any:
        run_seed = derive_seed(seed, noise_index)
        options = {"denoise_mask": latent.get("noise_mask"), "disable_pbar": True, "seed": run_seed}
        noise = generate_noise(run_seed)
        return guider.sample(noise, latent["samples"], sampler, sigmas, **options).to("cpu")

    return launch


class Runner:
    """Each run is a separate sampling call, and ignores any DCW node on the model or sampler.

    `call_count` is the number of model calls so far.
    """

    def __init__(self, context: SamplingContext, launch: Launch) -> None:
        validate_sampler(context.sampler)
        self.context, self._launch = context, launch
        self.call_count = 0
        self._progress = comfy.utils.ProgressBar(1)

    @classmethod
    def from_inputs(
        cls,
        guider: Any,
        sampler: Any,
        sigmas: Tensor,
        latent_image: dict[str, Any],
        seed: int,
        noise: Any = None,
    ) -> Self:
        """From SamplerCustomAdvanced's inputs. A `noise` overrides `seed`."""
        if len(sigmas) < 2:
            raise ValueError("sigmas must hold at least one step.")
        latent = adapt_latent_to_model(guider.model_patcher, latent_image)
        samples, seed = latent["samples"], getattr(noise, "seed", seed)

        def generate_noise(run_seed: int) -> Any:
            if noise is None:
                return comfy.sample.prepare_noise(samples, run_seed, latent.get("batch_index"))
            source = copy.copy(noise)
            source.seed = run_seed
            return source.generate_noise(latent)

        with fork_random_state():
            first_noise = None if noise is None else get_streams(generate_noise(seed))[0]
        context = SamplingContext.from_run(guider, sampler, sigmas, first_noise)
        return cls(context, create_launch(guider, latent, seed, generate_noise))

    def get_reference_call_count(self, calls_per_step: int = REFERENCE_CALLS_PER_STEP) -> int:
        return calls_per_step * max(self.context.step_count, MIN_REFERENCE_STEPS)

    def set_remaining_calls(self, count: int) -> None:
        """Size the progress bar for `count` more model calls."""
        self._progress.update_absolute(self.call_count, self.call_count + count)

    def execute(
        self,
        handler: Callable[[Run], Tensor],
        noise_index: int = 0,
        sigmas: list[float] | None = None,
        launch: Launch | None = None,
    ) -> Any:
        """Return the latent, as a sampler node returns it, of a run that `handler` samples.

        `sigmas` and `launch` replace the configuration's own for this run.
        """

        def handle_run(run: Run) -> Tensor:
            return handler(replace(run, model=ModelProxy(self._count_call, run.model)))

        sampler = wrap_sampler(self.context.sampler, handle_run)
        run_sigmas = torch.tensor(sigmas or self.context.sigmas)
        # Samplers that draw from the global generator then get the same noise in every run.
        with fork_random_state():
            return (launch or self._launch)(sampler, run_sigmas, noise_index)

    def sample(
        self,
        sample_run: Callable[[Run], RunResult],
        noise_index: int = 0,
        sigmas: list[float] | None = None,
    ) -> tuple[Any, RunResult]:
        """Like `execute`, and also return the result of `sample_run`."""
        results = []

        def handle_run(run: Run) -> Tensor:
            results.append(sample_run(run))
            return results[-1].x

        return self.execute(handle_run, noise_index, sigmas), results.pop()

    def sample_reference(
        self,
        call_count: int,
        noise_index: int = 0,
        on_step: Callable[[float, Tensor], None] = lambda *_: None,
        prepare_run: Callable[[Run], Run] = lambda run: run,
    ) -> Any:
        """Return the reference solution's latent from the same noise, in `call_count` model calls.

        `on_step(sigma, x)` gets its state at the end of each of the configuration's steps.
        `prepare_run` may replace the run before it starts.
        """
        sigmas, conditions = self.context.sigmas, self.context.conditions
        substeps = reference.get_substep_sigmas(sigmas, conditions, call_count)

        def solve_run(run: Run) -> Tensor:
            run = prepare_run(run)
            x, step_ends, denoise = run.x, sigmas[1:], create_denoiser(run, sigmas)
            injections: dict[float, reference.NoiseInjection] = {}
            states = reference.solve_reference(denoise, x, substeps, conditions, injections)

            def solve_steps(*, to_end: bool = False) -> None:
                """Consumes each step's injected noise at once, so that memory does not grow."""
                nonlocal x
                while step_ends and (injections or to_end):
                    sigma, x = step_ends.pop(0), next(states)
                    injections.pop(sigma, None)
                    on_step(sigma, x)

            # On a model that predicts 0 the sampler exposes its noise, at no cost.
            zero_model = ModelProxy(lambda _, x, *__, **___: torch.zeros_like(x), run.model)
            dry_run = replace(run, model=zero_model, sigmas=run.sigmas.new_tensor(sigmas))
            recorder = reference.NoiseRecorder(x, sigmas[0], injections, on_begin=solve_steps)
            dry_run.sample(recorder, is_dry_run=True)
            del recorder
            solve_steps(to_end=True)
            return x

        # Some model patches look their σ up among the run's.
        all_sigmas = [sigmas[0], *(sigma for step in substeps for sigma in step[1:])]
        return self.execute(solve_run, noise_index, all_sigmas)

    def _count_call(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()
        denoised = model(*args, **kwargs)
        self.call_count += 1
        self._progress.update_absolute(self.call_count, max(self.call_count, self._progress.total))
        return denoised
