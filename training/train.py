"""Train the controller: first on exact mixtures, then on mixtures and networks together."""

import argparse
import random
import time
from collections.abc import Mapping
from dataclasses import fields
from itertools import cycle, islice
from pathlib import Path

import torch

from dcw_core.controller.network import (
    WEIGHTS_PATH,
    Controller,
    ControllerConfig,
    load_controller,
    save_controller,
)

from .mixtures import SHAPE, MixtureModel
from .networks import NETWORK_NAMES, load_family
from .objective import accumulate_gradient
from .problems import Family, Problem, draw_problem

MIXTURES = Family(
    MixtureModel,
    SHAPE,
    kinds=("flow", "flow", "flow", "sd", "sd", "ddpm", "zero_snr"),
    batch_size=32,
    reference_step_count=80,
    step_counts=(4, 5, 5, 6, 6, 6, 7, 8, 8, 10, 10, 10, 12, 15, 20, 30, 50),
    penalizes_harm=True,
)
# A reference solution costs as much as several updates, so a problem is used about this often.
_USES_PER_PROBLEM = 8
_POOL_SIZE = 60
_WARMUP_UPDATE_COUNT = 20
_LOG_INTERVAL = 50
# A run of the CIFAR model costs three times as much as the others', so it gets half their turns.
_NETWORK_CYCLE = ("flowers-dit", "scenes-unet", "cifar", "flowers-dit", "scenes-unet")


class ProblemPool:
    """The latest problems of one family."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self._problems: list[Problem] = []
        self._use_count = 0

    def draw(self) -> Problem:
        if self._use_count % _USES_PER_PROBLEM == 0 or len(self._problems) < _USES_PER_PROBLEM:
            self._problems = [*self._problems[1 - _POOL_SIZE :], draw_problem(self.family)]
        self._use_count += 1
        return random.choice(self._problems)


def train_phase(
    controller: Controller,
    networks: Mapping[str, Family],
    update_count: int,
    learning_rate: float,
) -> None:
    """Each update has one batch of mixtures, and one of the next of `networks`, if any."""
    hidden = [layer.get_parameter("weight") for layer in controller.weighting[:-1:2]]
    others = [one for one in controller.parameters() if all(one is not w for w in hidden)]
    optimizers = [
        torch.optim.Muon(hidden, weight_decay=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.01),
    ]
    pools = {name: ProblemPool(one) for name, one in {"mixtures": MIXTURES, **networks}.items()}
    snrs: dict[str, list[torch.Tensor]] = {name: [] for name in pools}
    turns = cycle(name for name in _NETWORK_CYCLE if name in networks)
    start = time.monotonic()
    for update in range(update_count):
        controller.zero_grad()
        for name in ("mixtures", *islice(turns, 1)):
            pool = pools[name]
            snrs[name].append(accumulate_gradient(controller, pool.family, pool.draw()))
        for network in (controller.weighting, controller.placement):
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        ramp = min(1, (update + 1) / _WARMUP_UPDATE_COUNT, 1.4 * (1 - update / update_count))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * ramp
            optimizer.step()
        if (update + 1) % _LOG_INTERVAL == 0:
            report = [f"{name} {torch.cat(snrs[name]).nanmedian():.1f} dB" for name in pools]
            print(f"{update + 1}, {time.monotonic() - start:.0f} s:", "; ".join(report), flush=True)
            snrs = {name: [] for name in pools}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the latent models' directory")
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    parser.add_argument("--leave-out", nargs="*", choices=NETWORK_NAMES, default=[])
    flags = [field.name for field in fields(ControllerConfig) if field.name.startswith("use_")]
    parser.add_argument("--ablate", choices=flags, help="the ControllerConfig field to turn off")
    parser.add_argument("--initial", type=Path, help="weights to continue from")
    parser.add_argument("--mixture-updates", type=int, default=5000)
    parser.add_argument("--network-updates", type=int, default=750)
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the networks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    random.seed(options.seed)
    torch.manual_seed(options.seed)
    torch.set_flush_denormal(True)
    networks = {
        name: load_family(name, options.models, options.device)
        for name in NETWORK_NAMES
        if name not in options.leave_out
    }
    controller = Controller(ControllerConfig(**{options.ablate: False} if options.ablate else {}))
    if options.initial:
        controller = load_controller(torch.device("cpu"), options.initial).requires_grad_()
    train_phase(controller, {}, options.mixture_updates, learning_rate=5e-3)
    train_phase(controller, networks, options.network_updates, learning_rate=1.5e-3)
    save_controller(controller, options.output)


if __name__ == "__main__":
    main()
