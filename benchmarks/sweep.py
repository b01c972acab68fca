"""Check on random runs that DCW Apply is never worse, and that DCW Accelerate retains quality.

Results are cached, so the command resumes. To use several processes, run each with `--shard`, and
then run once without it for the whole report.
"""

import warnings

from tqdm import tqdm

from .environment import add_run_options, create_parser, has_accelerate_node, start_environment
from .run_config import Correction
from .sweep_report import print_accelerate_report, print_apply_report
from .sweep_runs import draw_run, score_run

_MIN_ACCELERATED_STEPS = 20
# A run also uses the two seeds after its own.
_SEED_SPACING = 10


def main() -> None:
    parser = create_parser(__doc__)
    add_run_options(parser, mixture_runs=1000, latent_runs=100)
    add = parser.add_argument
    add("--nodes", nargs="+", choices=("apply", "accelerate"), default=["apply", "accelerate"])
    add("--model-kind", choices=("auto", "ordinary"), default="auto")
    add("--shard", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
    add("--worst", type=int, default=15, help="how many of the worst runs to list")
    options = parser.parse_args()
    shard_index, shard_count = options.shard
    if not 0 <= shard_index < shard_count:
        parser.error(f"--shard: INDEX must be from 0 to COUNT - 1, got {shard_index}")
    environment = start_environment(parser, options, options.models)
    warnings.filterwarnings("ignore", module="torchsde|comfy")

    run_counts = {"mixture": options.mixture_runs}
    if options.models:
        run_counts["latent"] = options.latent_runs
    for family, run_count in run_counts.items():
        indices = range(shard_index, run_count, shard_count)
        runs = [draw_run(family, options.seed + _SEED_SPACING * index) for index in indices]
        long_runs = [run for run in runs if run.steps >= _MIN_ACCELERATED_STEPS]
        print(f"\n{len(runs)} runs of the {family} models, ComfyUI {environment.comfyui_version}")
        if "apply" in options.nodes and runs:
            correction = Correction("default", options.model_kind)
            outcomes = [score_run(run, correction, environment) for run in tqdm(runs, disable=None)]
            print_apply_report(outcomes, options.worst)
        if "accelerate" in options.nodes and long_runs and has_accelerate_node():
            correction = Correction("accelerate", options.model_kind)
            progress = tqdm(long_runs, disable=None)
            outcomes = [score_run(run, correction, environment) for run in progress]
            print_accelerate_report(outcomes, options.worst)


if __name__ == "__main__":
    main()
