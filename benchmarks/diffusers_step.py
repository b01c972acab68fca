"""The time that `enable_dcw` adds to each step of a pipeline, at production latent sizes.

Run `python -m benchmarks.diffusers_step`. The networks are replaced by a multiplication, so the
difference between the two runs is DCW's alone. It includes the dry run before the first step.
"""

import statistics
import time
from typing import Any
from unittest.mock import patch

from torch import Tensor

from dcw_core.diffusers import enable_dcw
from devtools.pipelines import create_pipeline, run_pipeline

from .timing import describe_hardware

STEP_COUNT, REPEAT_COUNT = 10, 5
# The family, the scheduler, and the arguments that give as many values as the named latent has.
CASES: dict[str, tuple[str, str, dict[str, int]]] = {
    "SD 1.5, 512², Euler": ("sd", "euler", {"height": 64, "width": 64}),
    "SDXL, 1024², Euler ancestral": ("sdxl", "euler_ancestral", {"height": 128, "width": 128}),
    "SDXL, 1024², DPM++ 2M": ("sdxl", "dpmpp_2m", {"height": 128, "width": 128}),
    # The tiny networks have 4 latent channels in place of 16, so each side is doubled.
    "FLUX, 1024², flow-match Euler": ("flux", "flow_euler", {"height": 256, "width": 256}),
    "Wan, 832×480, 33 frames, UniPC": (
        "wan",
        "flow_uni_pc",
        {"height": 960, "width": 1664, "num_frames": 33},
    ),
}


def measure_added_seconds(family: str, scheduler: str, **arguments: Any) -> float:
    """Return the median time per step with DCW, less that without."""

    def forward(hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor]:
        return (0.1 * hidden_states,)

    baseline, corrected = (create_pipeline(family, scheduler) for _ in range(2))
    enable_dcw(corrected)
    differences = []
    with patch.object(getattr(baseline, "transformer", None) or baseline.unet, "forward", forward):
        for _ in range(REPEAT_COUNT):
            start = time.perf_counter()
            run_pipeline(baseline, STEP_COUNT, **arguments)
            middle = time.perf_counter()
            run_pipeline(corrected, STEP_COUNT, **arguments)
            differences.append(time.perf_counter() - middle - (middle - start))
    return statistics.median(differences) / STEP_COUNT


def main() -> None:
    print(f"{describe_hardware()}\n\n| Latent and scheduler | Added per step |\n|---|---|")
    for name, (family, scheduler, arguments) in CASES.items():
        print(f"| {name} | {1000 * measure_added_seconds(family, scheduler, **arguments):.1f} ms |")


if __name__ == "__main__":
    main()
