"""Time what the nodes add to a run in ComfyUI, on a FLUX-sized latent and a trivial model."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from devtools import comfyui
from devtools.runs import create_run_inputs, get_context, sample_latent

from .tables import print_header, print_row
from .timing import describe_hardware, time_alternating

_SAMPLERS = ("euler", "dpmpp_2m", "uni_pc", "euler_ancestral", "dpmpp_2m_sde", "er_sde")
_STEP_COUNTS = (6, 10, 20, 50)
_CFG = 4.0


def create_dry_run(model: Any, sampler_name: str, steps: int) -> Callable[[], object]:
    """Return a function that repeats a sampler's dry run, bypassing its cache."""
    context = get_context(create_run_inputs(model, {}, sampler_name, steps=steps, cfg=_CFG))
    build_sampler = comfyui.import_package_module("nodes.runtime.dry_run").create_dry_run_sampler
    sampler = build_sampler(context.guider, context.sampler)._replace(key=None)
    profile_sampler = comfyui.import_package_module("dcw_core.dry_run").profile_sampler
    return partial(profile_sampler, sampler, context.sigmas, context.conditions)


def print_dry_runs(model: Any) -> None:
    print_header("Dry run, ms", *(f"{steps} steps" for steps in _STEP_COUNTS))
    for name in _SAMPLERS:
        functions = {str(steps): create_dry_run(model, name, steps) for steps in _STEP_COUNTS}
        times = time_alternating(functions, round_count=5).values()
        print_row(name, *(f"{1000 * seconds:.0f}" for seconds in times))


def print_node_overheads(model: Any) -> None:
    """Every run makes 10 model calls, so the difference from the baseline is the node's."""
    run = partial(
        sample_latent, latent={"samples": torch.zeros(1, 16, 128, 128)}, cfg=_CFG, steps=10
    )
    euler = comfyui.execute_node("KSamplerSelect", sampler_name="euler")
    times = time_alternating(
        {
            "no DCW": partial(run, model),
            "DCWAccelerate": partial(
                run, comfyui.execute_node("DCWAccelerate", model=model), steps=20
            ),
            "DCWApply": partial(run, comfyui.execute_node("DCWApply", model=model)),
            "DCWSampler": partial(
                run, model, sampler=comfyui.execute_node("DCWSampler", sampler=euler)
            ),
        }
    )
    print_header("10 model calls", "Whole run, ms", "Added, ms")
    for name, seconds in times.items():
        print_row(name, f"{1000 * seconds:.0f}", f"{1000 * (seconds - times['no DCW']):.0f}")


@torch.inference_mode()
def main() -> None:
    comfyui.start_comfyui()
    logging.getLogger().setLevel(logging.WARNING)
    from devtools.denoisers import create_gaussian_model

    model = create_gaussian_model("FLOW", "Flux", shift=3.0)
    print(describe_hardware())
    print_node_overheads(model)
    print_dry_runs(model)


if __name__ == "__main__":
    main()
