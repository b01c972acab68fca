"""ComfyUI's own sampling loops, rewritten in memory so that each step ends with a correction.

It shares no code with the package: it uses PyWavelets, and edits the loop's own variable.
"""

import ast
import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import comfy.k_diffusion.sampling
import comfy.samplers
import pywt
import torch
from torch import Tensor


def scale_bands(
    signal: Tensor, low: float, high: float, axes: tuple[int, ...] = (-2, -1)
) -> Tensor:
    """`signal` with its low Haar band times `low`, and its detail bands times `high`."""
    bands = pywt.dwtn(signal.cpu().numpy(), "haar", "symmetric", axes)
    scaled = {name: (high if "d" in name else low) * band for name, band in bands.items()}
    reconstructed = pywt.idwtn(scaled, "haar", "symmetric", axes)
    return (
        torch.from_numpy(reconstructed[tuple(slice(size) for size in signal.shape)])
        .to(signal)
        .contiguous()
    )


def apply_eq18(
    x: Tensor, denoised: Tensor, low: float, high: float, axes: tuple[int, ...] = (-2, -1)
) -> Tensor:
    return x + scale_bands(x - denoised, low, high, axes)


def get_varying_weights(sigma: float, sigma_next: float) -> list[tuple[float, float]]:
    """(high, low) for λ, μ₁ and μ₂. Each depends on both σ, so no two steps have the same."""
    time, time_next = sigma / (1 + sigma), sigma_next / (1 + sigma_next)
    return [
        (0.05 * time, 0.02 + 0.08 * time_next),
        (0.1 + 0.2 * time_next, 0.3 * time),
        (-0.1 * time_next, -time / 5),
    ]


class HistoryCorrection:
    """The three-term correction under `get_varying_weights`, for one run."""

    def __init__(self) -> None:
        self._predictions: list[Tensor] = []
        self._last: Tensor

    def __call__(self, x: Tensor, denoised: Tensor, sigma: float, sigma_next: float) -> Tensor:
        self._predictions.insert(0, denoised)
        state = x if sigma_next else self._last
        differences = (newer - older for newer, older in pairwise([state, *self._predictions]))
        terms = zip(get_varying_weights(sigma, sigma_next), differences, strict=False)
        self._last = x + sum(
            scale_bands(difference, low, high) for (high, low), difference in terms
        )
        return self._last.clone()


# One step of the `constant_schedule` fixture.
apply_constant_correction = partial(apply_eq18, low=0.04, high=0.015)


def assert_exact(actual: Tensor, expected: Tensor, baseline: Tensor) -> None:
    """Within 0.1% of the correction's effect."""
    error, effect = (actual - expected).norm(), (expected - baseline).norm()
    assert error < 0.001 * effect, f"An error of {error:.3g} on an effect of {effect:.3g}"


def create_rewritten_sampler(name: str, correct: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """ComfyUI's sampler `name`, running `x = correct(x, denoised)` after each step above σ = 0."""
    return create_stepwise_sampler(
        name, lambda x, denoised, _, end: correct(x, denoised) if end else x
    )


def create_stepwise_sampler(
    name: str, correct: Callable[[Tensor, Tensor, float, float], Tensor]
) -> Any:
    """The same, with `x = correct(x, denoised, sigma, sigma_next)` after every step."""
    sampler = comfy.samplers.sampler_object(name)
    namespace = {**vars(comfy.k_diffusion.sampling), "_correct": correct}
    FunctionType(_compile_rewritten_functions(), namespace)()
    sampler.sampler_function = namespace[sampler.sampler_function.__name__]
    return sampler


@cache
def _compile_rewritten_functions() -> CodeType:
    module = ast.parse(inspect.getsource(comfy.k_diffusion.sampling))
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    for function in module.body:
        assert isinstance(function, ast.FunctionDef)
        for loop in function.body:
            if isinstance(loop, ast.For) and "trange(" in ast.unparse(loop.iter):
                state = ast.unparse(function.body[-1]).removeprefix("return ")
                report = next(n for n in loop.body if "callback" in ast.unparse(n))
                loop.body.insert(
                    loop.body.index(report), _parse_statement("_first = denoised.clone()")
                )
                span = "float(sigmas[i]), float(sigmas[i + 1])"
                end = _parse_statement(f"{state} = _correct({state}, _first, {span})")
                for branch in loop.body:
                    if isinstance(branch, ast.If) and isinstance(branch.body[-1], ast.Continue):
                        branch.body.insert(-1, end)
                loop.body.append(end)
    return compile(ast.fix_missing_locations(module), "<oracle>", "exec")


def _parse_statement(source: str) -> ast.stmt:
    return ast.parse(source).body[0]
