from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from dcw_core import DEFAULT, Conditions, Table

EPS = Conditions(sigma_max=14.6, family="SD15 diffusion")
SIGMAS = [14.6, 6.0, 2.0, 0.7, 0.2, 0.0]
WEIGHTS = 0.1 * torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
RUN = {"sampler_name": "euler", "model": "a", "loras": ["b"], "cfg": 7, "gain": 6.02}
RESIDUAL = Table.from_residual(WEIGHTS, SIGMAS, EPS, **RUN)
TABLE = replace(RESIDUAL, is_residual=False)
NO_HISTORY = replace(TABLE, times=TABLE.times[:-1], lambdas=TABLE.lambdas[:-1], mu1=(), mu2=())


def sample_euler(*correctors, pass_state=True):
    """Euler on unit Gaussian data, with each corrector applied in turn."""
    x = 14.6 * torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(1))
    for sigma, sigma_next in pairwise(SIGMAS):
        denoised = x / (1 + sigma**2)
        for corrector in correctors:
            corrector.begin(denoised, sigma, x if pass_state else None)
        x = denoised.lerp(x, sigma_next / sigma)
        for corrector in correctors:
            x = corrector.end(x, sigma_next)
    return x


@pytest.mark.parametrize("pass_state", [False, True])
@pytest.mark.parametrize("strength", [1.0, 0.5, 0.0])
def test_residual_table_is_applied_after_the_default(strength, pass_state):
    residual, default, table = (
        schedule.corrector(SIGMAS, EPS, strength=strength)
        for schedule in (RESIDUAL, DEFAULT, TABLE)
    )
    actual = sample_euler(residual, pass_state=pass_state)
    torch.testing.assert_close(actual, sample_euler(default, table), atol=1e-3, rtol=0)


def test_residual_table_reports_the_default_and_the_residual_weights():
    sample_euler(corrector := RESIDUAL.corrector(SIGMAS, EPS))
    applied = corrector.applied_weights[2.0, 0.7]
    assert applied.shape == (8, 4)
    torch.testing.assert_close(applied[5:], WEIGHTS[2], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("sigmas", "with_history", "without_history"),
    [
        (SIGMAS, range(5), range(4)),
        (SIGMAS[:3], range(2), range(2)),
        (SIGMAS[2:], None, range(2, 4)),
        (SIGMAS[::2], None, None),
        ([14.6, 6.0, 0.0], None, None),
        ([14.6, 6.1, *SIGMAS[2:]], None, None),
        ([14.6, 0.0], None, None),
        ([], None, None),
    ],
)
def test_find_rows_matches_only_the_calibrated_steps(sigmas, with_history, without_history):
    assert TABLE.find_rows(sigmas, EPS) == with_history
    assert NO_HISTORY.find_rows(sigmas, EPS) == without_history


def test_table_describes_its_configuration_and_rejects_another_family():
    assert "for a, b, euler, 5 steps, CFG 7 (+6.0 dB over no DCW)" in TABLE.describe()
    assert RESIDUAL.describe().endswith("(+6.0 dB over the default)")
    assert "5 steps" in NO_HISTORY.describe()
    with pytest.raises(ValueError, match=r"'SD15 diffusion'.*'Flux flow'"):
        TABLE.corrector(SIGMAS, replace(EPS, family="Flux flow"))


def test_table_rejects_a_step_to_zero_without_history():
    with pytest.raises(ValueError, match="end in 0 only with mu1"):
        replace(TABLE, mu1=(), mu2=())


def test_residual_table_requires_three_levels_and_history():
    with pytest.raises(ValueError, match="is_residual needs mu1, mu2 and 3 levels"):
        replace(NO_HISTORY, is_residual=True)
    with pytest.raises(ValueError, match="is_residual must be a valid boolean"):
        replace(TABLE, is_residual=1)
