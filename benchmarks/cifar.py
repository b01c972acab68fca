"""Measure DCW on `google/ddpm-cifar10-32`: KID against real images, PSNR, and a same-seed sheet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from devtools import comfyui

from .cache import hash_bytes
from .environment import Environment, create_parser, start_environment
from .features import extract_features, read_images
from .figures import save_sheet
from .metrics import Estimate, bootstrap_kid, compute_detail_ratio, compute_psnr
from .run_config import Correction, RunConfig
from .sampling import sample_reference, sample_run
from .tables import print_header, print_row

_BATCH_SIZE = 32
_REFERENCE_CALLS = 32
_SHEET_COLUMN_COUNT = 12
# By model and steps: the lowest KID among dpmpp_2m, ipndm, deis and uni_pc, on 256 images.
_BEST_SAMPLERS = {
    ("cifar-eps", 6): "ipndm",
    ("cifar-eps", 10): "uni_pc",
    ("cifar-flow", 6): "ipndm",
    ("cifar-flow", 10): "dpmpp_2m",
}

# A run, and the run to which its KID is compared.
type Comparison = tuple[RunConfig, RunConfig]


def list_euler_comparisons(base: RunConfig) -> Iterator[Comparison]:
    for (model, steps), best_sampler in _BEST_SAMPLERS.items():
        run = replace(base, model=model, scheduler="beta", steps=steps)
        yield replace(run, correction=Correction()), replace(run, sampler=best_sampler)


def list_ancestral_comparisons(base: RunConfig) -> Iterator[Comparison]:
    for model in ("cifar-eps", "cifar-flow"):
        run = replace(base, model=model, sampler="euler_ancestral", scheduler="beta")
        yield replace(run, correction=Correction()), run


def list_adaptive_comparisons(base: RunConfig) -> Iterator[Comparison]:
    for run in (
        replace(base, model="cifar-flow", scheduler="beta", steps=6),
        replace(base, sampler="euler_ancestral"),
        replace(base, sampler="dpmpp_2m", scheduler="karras"),
    ):
        yield replace(run, correction=Correction("adaptive")), run


SECTIONS: dict[str, Callable[[RunConfig], Iterator[Comparison]]] = {
    "euler": list_euler_comparisons,
    "ancestral": list_ancestral_comparisons,
    "adaptive": list_adaptive_comparisons,
}


@dataclass(frozen=True)
class CifarScorer:
    """KID uses `batch_count` batches, and the distances to the reference use the first batch."""

    environment: Environment
    batch_count: int

    def sample_images(self, config: RunConfig) -> Tensor:
        return _to_images(sample_run(config, self.environment).samples)

    def sample_reference_images(self, config: RunConfig) -> Tensor:
        sigmas = sample_run(config, self.environment).sigmas
        return _to_images(sample_reference(config, sigmas, self.environment, _REFERENCE_CALLS))

    def measure_kid(self, config: RunConfig, real_images: Tensor) -> Tensor:
        # Ancestral samplers also use the seed after their own.
        seeds = range(config.seed, config.seed + 2 * self.batch_count, 2)
        batches = (self.sample_images(replace(config, seed=seed)) for seed in seeds)
        features = torch.cat([self._get_features(images) for images in batches])
        return bootstrap_kid(self._get_features(real_images), features)

    def _get_features(self, images: Tensor) -> Tensor:
        key = "inception", hash_bytes([images.numpy().tobytes()])
        cache = self.environment.cache
        return cache.get_or_compute(key, lambda: extract_features(images, "inception"))


def _to_images(samples: Tensor) -> Tensor:
    """Quantise to 8 bits, as the real images are."""
    return (127.5 * samples + 127.5).round().clamp(0, 255) / 255


def describe_run(config: RunConfig) -> str:
    correction = f" + DCW ({config.correction.kind})" if config.correction else ""
    return f"{config.model}, {config.sampler}{correction}, {config.scheduler}, {config.steps} steps"


def print_comparison(runs: Comparison, scorer: CifarScorer, real_images: Tensor | None) -> None:
    kid_cells = [("", ""), ("", "")]
    if real_images is not None:
        kid, baseline_kid = (scorer.measure_kid(config, real_images) for config in runs)
        ratio = "{:.2f} ({:.2f}–{:.2f})".format(*Estimate.from_draws(kid / baseline_kid))
        kid_cells = [(f"{1000 * kid[0]:.1f}", ratio), (f"{1000 * baseline_kid[0]:.1f}", "")]
    for config, cells in zip(runs, kid_cells, strict=True):
        images = scorer.sample_images(config), scorer.sample_reference_images(config)
        psnr, detail = compute_psnr(*images).median(), compute_detail_ratio(*images).median()
        print_row(describe_run(config), *cells, f"{psnr:.1f}", f"{detail:.2f}")


def main() -> None:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("--real", type=Path, help="real images as an .npz or a directory; without it, no KID")
    add("--real-count", type=int, default=2000, help="how many real images to use")
    add("--batches", type=int, default=4, help="how many batches to sample for KID")
    add("--batch-size", type=int, default=_BATCH_SIZE)
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add("--output", type=Path, default=comfyui.ROOT / "build/quality", help="for the sheet")
    options = parser.parse_args()
    real_images = None
    if options.real:
        try:
            real_images = read_images(options.real, options.real_count).movedim(-1, 1) / 255
        except (OSError, ValueError) as error:
            parser.error(f"--real: {error}")
    scorer = CifarScorer(start_environment(parser, options, None), options.batches)
    base = RunConfig("cifar-eps", 1.0, options.seed, options.batch_size)

    print_header("Run", "KID × 1000", "Ratio to the next row (95%)", "PSNR", "Detail")
    sheet = {}
    for section in options.sections:
        for corrected, baseline in SECTIONS[section](base):
            print_comparison((corrected, baseline), scorer, real_images)
            label = describe_run(corrected)
            sheet[label] = scorer.sample_images(corrected)
            sheet[f"reference solution of {label}"] = scorer.sample_reference_images(corrected)
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "cifar.png"
    save_sheet({label: images[:_SHEET_COLUMN_COUNT] for label, images in sheet.items()}, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
