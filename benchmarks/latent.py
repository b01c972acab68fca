"""Measure DCW on the guided latent models: a table, same-seed sheets, and a chart."""

from collections.abc import Sequence
from pathlib import Path

from devtools import comfyui

from .environment import create_parser, has_accelerate_node, start_environment
from .figures import Series, save_chart, save_sheet
from .latent_rows import SECTIONS, Row
from .latent_scores import IMAGE_COUNT, LatentScorer
from .run_config import RunConfig
from .sampling import sample_run
from .tables import print_header, print_row

GUIDANCE_BY_MODEL = {"flowers-dit": 4.0, "scenes-unet": 7.0}
_SHEET_COLUMN_COUNT = 8


def describe_run(config: RunConfig) -> str:
    parts = [config.sampler, config.scheduler, f"{config.steps} steps"]
    if config.patch.name != "none":
        parts.append(str(config.patch))
    if config.correction and config.correction.kind == "accelerate":
        parts.append(f"speedup {config.correction.speedup:g}")
    return ", ".join(parts)


def print_scores(row: Row, scorer: LatentScorer, decode: bool) -> None:
    result = sample_run(row.config, scorer.environment)
    image_scores = ["", "", ""]
    if decode and row.is_decoded:
        psnr, distance, detail = scorer.measure_images(row.config)
        image_scores = [f"{psnr:.1f}", f"{distance:.4f}", f"{detail:.3f}"]
    method = row.method + " (skipped)" * result.is_skipped
    snr = scorer.measure_snr(row.config)
    print_row(method, describe_run(row.config), result.call_count, f"{snr:.1f}", *image_scores)


def save_model_sheet(rows: Sequence[Row], scorer: LatentScorer, path: Path) -> None:
    images = {}
    for row in rows:
        result = sample_run(row.config, scorer.environment)
        label = f"{row.method}: {describe_run(row.config)}; {result.call_count} calls"
        images[label] = scorer.decode(row.config, result.samples)[0]
    reference = scorer.decode(rows[0].config, scorer.get_reference(rows[0].config))[0]
    images = {"reference solution of the next row": reference, **images}
    save_sheet({label: batch[:_SHEET_COLUMN_COUNT] for label, batch in images.items()}, path)


def collect_series(rows: Sequence[Row], scorer: LatentScorer) -> Series:
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        call_count = sample_run(row.config, scorer.environment).call_count
        series.setdefault(row.method, []).append((call_count, scorer.measure_images(row.config)[0]))
    return series


def main() -> None:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the directory of the latent models' weights")
    add("--only", nargs="+", choices=GUIDANCE_BY_MODEL, default=list(GUIDANCE_BY_MODEL))
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add("--no-decode", action="store_true", help="print latent SNR only, and save no figures")
    add("--output", type=Path, default=comfyui.ROOT / "build/quality", help="for the figures")
    options = parser.parse_args()
    scorer = LatentScorer(start_environment(parser, options, options.models))
    sections = list(options.sections)
    if "accelerate" in sections and not has_accelerate_node():
        sections.remove("accelerate")

    panels = {}
    for model in options.only:
        base = RunConfig(model, GUIDANCE_BY_MODEL[model], options.seed, IMAGE_COUNT)
        title, decoded_rows = f"{model}, CFG {base.guidance:g}", []
        print_header(title, "Run", "Calls", "Latent SNR", "PSNR", "DINOv2", "Detail")
        for section in sections:
            for row in SECTIONS[section](base, scorer):
                print_scores(row, scorer, decode=not options.no_decode)
                if row.is_decoded and not options.no_decode:
                    decoded_rows.append(row)
        if decoded_rows:
            options.output.mkdir(parents=True, exist_ok=True)
            save_model_sheet(decoded_rows, scorer, options.output / f"{model}.png")
            panels[title] = collect_series(decoded_rows, scorer)
    if panels:
        save_chart(panels, options.output / "quality.png")
        print(f"\nSaved the sheets and the chart in {options.output}")


if __name__ == "__main__":
    main()
