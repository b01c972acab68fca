"""Small loops with the call patterns of third-party samplers.

One that takes `correct` calls it at the end of every step, and so is its own oracle.
"""

from itertools import pairwise

import comfy.samplers
import torch
from comfy.samplers import KSAMPLER


def identity(x, *_):
    return x


def predict(model, x, sigma, extra_args):
    return model(x, sigma * torch.ones(len(x)), **extra_args)


def enumerate_steps(sigmas):
    return enumerate(pairwise(sigmas.tolist()))


def sample_euler(
    model, x, sigmas, extra_args, callback, disable, correct=identity, to_input=identity
):
    """It reports only what ComfyUI reads."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        denoised = predict(model, to_input(x), sigma, extra_args)
        callback({"x": x, "i": i, "denoised": denoised})
        x = correct(denoised.lerp(x, sigma_next / sigma), denoised, sigma, sigma_next)
    return x


def create_reporting_euler(extra):
    """As DistanceSampler, which gives all its sigmas as `sigma`."""

    def function(model, x, sigmas, callback, **kwargs):
        report = lambda info: callback({**info, **extra(sigmas)})  # noqa: E731
        return sample_euler(model, x, sigmas, callback=report, **kwargs)

    return function


def sample_in_place(model, x, sigmas, extra_args, callback, disable, correct=identity):
    """It keeps one tensor for its state, and reuses the prediction's for the update."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        denoised = predict(model, x, sigma, extra_args)
        callback({"x": x, "i": i, "sigma": sigma, "denoised": denoised})
        prediction = denoised.clone()
        x.copy_(correct(denoised.lerp_(x, sigma_next / sigma), prediction, sigma, sigma_next))
    return x


def sample_dy(model, x, sigmas, extra_args, callback, disable, correct=identity, report="after"):
    """As Euler Smea Dy and ppm: an extra step at half size, with the model's `noise` removed."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        denoised = predict(model, x, sigma, extra_args)
        if report == "twice":
            callback({"x": x, "i": i, "denoised": denoised})
        x = denoised.lerp(x, sigma_next / sigma)
        if i < 3:
            noise, small = model.noise, x[..., ::2, ::2]
            del model.noise
            small.lerp_(extra := predict(model, small, sigma, extra_args), 0.1)
            model.noise = noise
            if report == "twice":
                callback({"x": small, "i": i, "denoised": extra})
        if report == "after":
            callback({"x": x, "i": i, "sigma": sigma, "denoised": denoised})
        x = correct(x, denoised, sigma, sigma_next)
    return x


def take_heun_step(model, x, sigma, sigma_next, extra_args):
    """Clones every model input, and makes both stages' calls from one line."""
    slopes, predictions, stage = [], [], x
    for level in (sigma, sigma_next):
        predictions.append(predict(model, stage.clone().float(), level, extra_args))
        slopes.append((stage - predictions[-1]) / level)
        stage = x + (sigma_next - sigma) * sum(slopes) / len(slopes)
    return stage, predictions[0]


def sample_res4lyf(
    model, x, sigmas, extra_args, callback, disable, correct=identity, to_report=identity
):
    """A float64 state, reported after the update. It stops short of 0, and then denoises."""
    x = x.double()
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        reached = sigma_next or sigma / 10
        x, denoised = take_heun_step(model, x, sigma, reached, extra_args)
        info = {"i": i, "sigma": sigma, "sigma_next": reached, "denoised": denoised}
        callback({"x": to_report(x), **info})
        x = x if sigma_next else predict(model, x.float(), reached, extra_args)
        x = correct(x, denoised, sigma, sigma_next)
    callback({"x": x, **info, "final": True})
    return x.float()


def sample_tiled(model, x, sigmas, extra_args, callback, disable, correct=identity):
    """As RES4LYF with tiles: no call sees the whole state."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        denoised = torch.cat([predict(model, t, sigma, extra_args) for t in x.chunk(2, -1)], -1)
        x = denoised.lerp(x, sigma_next / sigma)
        callback({"x": x, "i": i, "sigma_next": sigma_next, "denoised": denoised})
        x = correct(x, denoised, sigma, sigma_next)
    return x


def sample_momentumized(
    model, x, sigmas, extra_args, callback, disable, correct=identity, churn=0.0
):
    """As res_momentumized: it reports the state before its churn, and its last step not at all."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas[:-1]):
        noisy = x + churn * sigma * torch.randn_like(x)
        denoised = predict(model, noisy, sigma, extra_args)
        stage = denoised.lerp(noisy, sigma_next / sigma)
        mean = (denoised + predict(model, stage, sigma_next, extra_args)) / 2
        callback({"x": x, "i": i, "sigma": sigma, "denoised": denoised})
        x = correct(mean.lerp(noisy, sigma_next / sigma), denoised, sigma, sigma_next)
    sigma, sigma_next = sigmas[-2:].tolist()
    denoised = predict(model, x, sigma, extra_args)
    return correct(denoised.lerp(x, sigma_next / sigma), denoised, sigma, sigma_next)


def sample_silent(model, x, sigmas, extra_args, callback, disable):
    return sample_euler(model, x, sigmas, extra_args, lambda info: None, disable)


def sample_supreme(model, x, sigmas, extra_args, callback, disable):
    """It reports from inside every model call."""

    def denoise(x, level):
        denoised = predict(model, x, level, extra_args)
        callback({"x": x, "i": i, "sigma": sigma, "denoised": denoised})
        return denoised

    for i, (sigma, sigma_next) in enumerate_steps(sigmas):  # noqa: B007
        x = denoise(denoise(x, sigma).lerp(x, 0.9), 0.9 * sigma).lerp(x, sigma_next / sigma)
    return x


def sample_two_line_euler(model, x, sigmas, extra_args, callback, disable, second_line, index=int):
    """The steps in `second_line` call the model from another line. `index` numbers the reports."""
    for i, (sigma, sigma_next) in enumerate_steps(sigmas):
        if i in second_line:
            denoised = model(x, sigma * torch.ones(len(x)), **extra_args)
        else:
            denoised = predict(model, x, sigma, extra_args)
        callback({"x": x, "i": index(i), "denoised": denoised})
        x = denoised.lerp(x, sigma_next / sigma)
    return x


def create_segmented_sampler(*names):
    """As Restart and bleh's chains: a call of a built-in sampler for each step."""

    def segments(model, x, sigmas, **kwargs):
        for i in range(len(sigmas) - 1):
            builtin = comfy.samplers.sampler_object(names[min(i, len(names) - 1)])
            x = builtin.sampler_function(model, x, sigmas[i : i + 2].clone(), **kwargs)
        return x

    return KSAMPLER(segments)
