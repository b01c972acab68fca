import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core.controller.network import (
    Controller,
    ControllerConfig,
    load_controller,
    save_controller,
)
from training import train
from training.objective import accumulate_gradient
from training.problems import draw_problem
from training.schedulers import draw_angles, draw_noise_range

SMALL = replace(train.MIXTURES, batch_size=4, reference_step_count=30, step_counts=(5, 6))


@given(st.integers(0, 10**6), st.integers(2, 50), st.floats(0.2, 1))
def test_every_drawn_schedule_falls_to_zero(seed, step_count, denoise):
    random.seed(seed)
    angles = draw_angles(draw_noise_range(SMALL.kinds, denoise), step_count)
    assert (len(angles), angles[-1]) == (step_count + 1, 0)
    assert (np.diff(angles) < 0).all()


def test_short_training_gains_over_euler_and_can_be_loaded(monkeypatch, tmp_path):
    monkeypatch.setattr(train, "MIXTURES", SMALL)
    random.seed(0)
    torch.manual_seed(0)
    controller = Controller(ControllerConfig(use_paper_term=False))
    problems = [draw_problem(SMALL) for _ in range(6)]

    def measure_snr():
        random.seed(1)
        return torch.cat([accumulate_gradient(controller, SMALL, one) for one in problems]).median()

    euler_snr = measure_snr()
    train.train_phase(controller, {}, update_count=50, learning_rate=5e-3)
    assert measure_snr() > euler_snr + 1

    save_controller(controller, tmp_path / "weights.safetensors")
    loaded = load_controller(torch.device("cpu"), tmp_path / "weights.safetensors")
    assert loaded.config == controller.config
    assert loaded.weighting[0].weight == pytest.approx(controller.weighting[0].weight.detach())
