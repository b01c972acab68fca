from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Conditions, Weights
from dcw_core.calibration.fit import FitProblem, fit_residual
from dcw_core.calibration.score import Score
from dcw_core.correction import FixedWeightCorrector

CONDITIONS = Conditions(sigma_max=9.0)
SIGMAS = [9.0, 5.0, 2.0, 0.7, 0.0]
TRUE_WEIGHTS = torch.tensor([[0.0] * 4, [0.2, 0.4, 0.6, 0.8], [-0.1, 0.0, 0.1, 0.2]])


def add_bands(x, terms, weights):
    """A state is [band, image, value], so it is its own projection."""
    pairs = zip(terms, torch.tensor(weights), strict=False)
    return x + sum(term * row.view(-1, 1, 1) for term, row in pairs)


def sample_states(corrector, sigmas, seed=0):
    """An Euler run whose predictions are random, so that its terms are independent."""
    generator, states = torch.Generator().manual_seed(seed), {}
    x = torch.randn(4, 3, 400, generator=generator)
    for sigma, sigma_next in pairwise(sigmas):
        denoised = torch.randn(x.shape, generator=generator)
        corrector.begin(denoised, sigma)
        x = states[sigma_next] = corrector.end(denoised.lerp(x, sigma_next / sigma), sigma_next)
    return states


def sample_with_weights(weights, sigmas, seed=0):
    """`weights` are [step, term, band]."""
    by_step = dict(zip(pairwise(sigmas), weights.tolist(), strict=True))
    corrector = FixedWeightCorrector(lambda *step: Weights(by_step[step]), add_bands, sigmas=sigmas)
    return sample_states(corrector, sigmas, seed)


def fit_weights(targets, sigmas=SIGMAS):
    def sample(corrector):
        return sample_states(corrector, sigmas)[sigmas[-1]]

    return fit_residual(FitProblem(sample, targets, lambda x: x, add_bands), sigmas, CONDITIONS)


@given(seed=st.integers(0, 1000), to_zero=st.booleans())
def test_fit_recovers_weights_that_generalise_to_other_noise(seed, to_zero):
    sigmas = SIGMAS if to_zero else SIGMAS[:-1]
    true_weights = TRUE_WEIGHTS * torch.rand(
        len(sigmas) - 1, 3, 4, generator=torch.Generator().manual_seed(seed)
    )
    fitted = fit_weights(sample_with_weights(true_weights, sigmas), sigmas)
    target, corrected, baseline = (
        sample_with_weights(weights, sigmas, seed=1)[sigmas[-1]]
        for weights in (true_weights, fitted, 0 * true_weights)
    )
    assert corrected.dist(target) < 0.1 * baseline.dist(target)


def test_fit_returns_zero_weights_without_a_residual():
    assert not fit_weights(sample_with_weights(torch.zeros(4, 3, 4), SIGMAS)).any()


def test_fit_ignores_intermediate_deviations_without_a_final_error():
    sigmas = SIGMAS[:-1]
    targets = sample_with_weights(TRUE_WEIGHTS.expand(3, 3, 4), sigmas)
    targets[0.7] = sample_with_weights(torch.zeros(3, 3, 4), sigmas)[0.7]
    assert not fit_weights(targets, sigmas).any()


def test_fit_is_robust_to_one_diverging_image():
    targets = sample_with_weights(TRUE_WEIGHTS.expand(4, 3, 4), SIGMAS)
    for target in targets.values():
        target[:, 0] *= 1000
    torch.testing.assert_close(fit_weights(targets)[-1, 1], TRUE_WEIGHTS[1], atol=0.25, rtol=0)


def test_loss_weights_bands_equally_and_penalises_blur_more_than_noise():
    target, noise = torch.randn(2, 4, 1, 5000, generator=torch.Generator().manual_seed(0))
    scales = torch.tensor([1.0, 10, 100, 1000]).view(4, 1, 1)
    blurred = Score.from_bands(0.7 * target, target)
    scaled = Score.from_bands(0.7 * scales * target, scales * target)
    assert scaled.loss == pytest.approx(blurred.loss, abs=1e-4)
    assert Score.from_bands(target + 0.3 * noise, target).loss < blurred.loss
    assert Score.from_bands(target * torch.nan, target).loss == torch.inf


def test_score_snr_is_the_mean_over_images():
    target = torch.randn(4, 2, 50, generator=torch.Generator().manual_seed(0))
    result = target * torch.tensor([[0.9], [0.999]])
    assert Score.from_bands(result, target).snr == pytest.approx(40, abs=0.01)
