"""Time one step of the default correction, and `correct()` beside the paper's implementation.

It does not need ComfyUI.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from dcw_core import DEFAULT, Conditions, correct

from .memory import measure_memory
from .tables import print_header, print_row
from .timing import describe_hardware, time_alternating, time_repeated

LOW, HIGH = 0.05, 0.01
SHAPES = {
    "SD1.5": (1, 4, 64, 64),
    "SDXL": (1, 4, 128, 128),
    "FLUX, 1024²": (1, 16, 128, 128),
    "FLUX, odd size": (1, 16, 127, 129),
    "FLUX, batch 4": (4, 16, 128, 128),
    "video, 720p": (1, 16, 21, 90, 160),
    "audio": (1, 64, 6000),
}
_SIGMAS = [1 - step / 10 for step in range(11)]
# By this step the corrector holds its whole history.
_STEADY_STEP = 5


def create_step(x: Tensor, predictions: Iterator[Tensor]) -> Callable[[], Tensor]:
    """Return a function that repeats one step of a 10-step euler run, with a full history."""
    conditions = Conditions(sigma_max=1.0, flow=True)
    corrector = DEFAULT.corrector(_SIGMAS, conditions, dims=_get_dims(x))

    def run_step(index: int = _STEADY_STEP) -> Tensor:
        corrector.begin(next(predictions), _SIGMAS[index], x)
        return corrector.end(x, _SIGMAS[index + 1])

    for index in range(_STEADY_STEP):
        run_step(index)
    return run_step


def create_paper_correction(x: Tensor, denoised: Tensor, wavelet: str) -> Callable[[], Tensor]:
    """Eq. 18-19 as printed: transform both tensors, correct each band, and transform back."""
    import pytorch_wavelets

    if x.ndim == 3:
        forward = pytorch_wavelets.DWT1DForward(J=1, wave=wavelet, mode="zero").to(x.device)
        inverse = pytorch_wavelets.DWT1DInverse(wave=wavelet, mode="zero").to(x.device)
    else:
        forward = pytorch_wavelets.DWTForward(J=1, wave=wavelet, mode="zero").to(x.device)
        inverse = pytorch_wavelets.DWTInverse(wave=wavelet, mode="zero").to(x.device)
        x, denoised = x.flatten(1, -3), denoised.flatten(1, -3)

    def run_correction() -> Tensor:
        (x_low, (x_high,)), (clean_low, (clean_high,)) = forward(x), forward(denoised)
        low = x_low + LOW * (x_low - clean_low)
        high = x_high + HIGH * (x_high - clean_high)
        result: Tensor = inverse((low, [high]))
        return result

    return run_correction


def print_steps(device: str) -> None:
    """Memory is in latents. The peak includes the history, the prediction and the result."""
    print_header("Step", "Shape", "Warm, ms", "Cold, ms", "ns per value", "Held", "Peak")
    # Like a model call, this evicts the previous step's data from the caches.
    evict_caches = torch.zeros(1 << 25, device=device).neg_
    for name, shape in SHAPES.items():
        x, *predictions = (torch.randn(shape, device=device) for _ in range(4))
        step = create_step(x, cycle(predictions))
        warm = time_repeated({"step": step}, device)["step"]
        cold = time_alternating({"model": evict_caches, "step": step}, device)["step"]
        del step
        # Each prediction is a new tensor, as a model's is, so that a retained one is counted.
        memory = measure_memory(
            partial(create_step, x, map(torch.clone, cycle(predictions))), device
        )
        times = f"{1e3 * warm:.2f}", f"{1e3 * cold:.2f}", f"{1e9 * cold / x.numel():.1f}"
        print_row(name, _format_shape(x), *times, *(f"{size / x.nbytes:.1f}" for size in memory))


def print_corrections(wavelet: str, device: str) -> None:
    titles = "One lerp, µs", "Paper's, µs", "correct(), µs", "Speedup", "Speedup, cold", "Peak"
    print_header(wavelet, "Shape", *titles)
    speedups = []
    for name, shape in SHAPES.items():
        x, denoised = torch.randn(shape, device=device), torch.randn(shape, device=device)
        functions: dict[str, Callable[[], Tensor]] = {
            "paper": create_paper_correction(x, denoised, wavelet),
            "correct": partial(correct, x, denoised, LOW, HIGH, wavelet=wavelet, dims=_get_dims(x)),
        }
        warm = time_repeated({"lerp": partial(torch.lerp, x, denoised, -HIGH), **functions}, device)
        cold = time_alternating(functions, device)
        speedups.append([times["paper"] / times["correct"] for times in (warm, cold)])
        ratios = *speedups[-1], measure_memory(functions["correct"], device).peak_bytes / x.nbytes
        microseconds = (f"{1e6 * seconds:,.0f}" for seconds in warm.values())
        print_row(name, _format_shape(x), *microseconds, *(f"{ratio:.1f}" for ratio in ratios))
    warm_speedup, cold_speedup = map(statistics.median, zip(*speedups, strict=True))
    print(f"\n{wavelet}: median speedup {warm_speedup:.1f}, and {cold_speedup:.1f} cold")


def _get_dims(x: Tensor) -> tuple[int, ...]:
    return (-1,) if x.ndim == 3 else (-2, -1)


def _format_shape(x: Tensor) -> str:
    return "×".join(map(str, x.shape))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--steps-only", action="store_true", help="needs no pytorch_wavelets")
    options = parser.parse_args()
    # glibc returns freed memory to the system until it has seen a large block, as any process that
    # holds a model has. Without this, page faults inflate the times on small latents.
    torch.empty(31 << 20, dtype=torch.uint8)
    print(describe_hardware(options.device))
    print_steps(options.device)
    if not options.steps_only:
        for wavelet in ("haar", "db4"):
            print_corrections(wavelet, options.device)


if __name__ == "__main__":
    main()
