"""Detects step-distilled models, which already compensate for their own discretisation error.

docs/distilled.md states the rule and its scores.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PureWindowsPath

from .conditions import Conditions
from .validation import validate_choice

MODEL_KINDS = ("auto", "ordinary", "distilled")

# Scores of the evidence for distillation. _CONCLUSIVE exceeds that of any guidance against it.
_CONCLUSIVE, _STRONG, _WEAK = 5, 2, 1
# These patterns match lowercase names whose words are separated by spaces.
_DISTILLATION_METHOD_PATTERN = re.compile(
    r"light ?x2v|caus ?vid|acc ?vid|fusioni? ?x\b|fast ?wan|(self|causal) ?forcing"
    r"|hyper ?(sd|flux)|(lcm|dmd|tcd|pcm|rcm)(?![a-z])"
    r"|distill(?!er)"
    r"|(?<![\d.v])\d\d? ?steps?(?![a-z]| ?\d{3})"
)
# Such models are not step-distilled, so this is removed from a name first.
_NEGATED_PATTERN = re.compile(r"(de|un|non|\b(de|un|no|non|not) |\bno|cfg |guidance )distill")
_MODEL_NAME_PATTERN = re.compile(
    r"turbo|lightning|schnell|^(?!.*base).*klein|(?<![a-z])(rapid|zit|ming image)(?![a-z])"
)
_AMBIGUOUS_KEYWORD_PATTERN = re.compile(r"(?<![a-z])(hyper|flash|fast)(?![a-z])")
_WORD_BOUNDARY = re.compile(r"[-_ ]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Manual sigmas can be dense in one stage and sparse in the next, so extrapolation is bounded.
_MAX_RUN_TO_STAGE_RATIO = 3
_TIMESTEP_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class RunEvidence:
    """What is known of a run before it samples.

    `step_count` covers all stages of a split run, and `guidance` is its CFG scale.
    `has_embedded_guidance` means that the model takes a scale above 1 as an input, as FLUX dev
    does. `model_names` and `lora_names` are file names or paths, and `class_names` those of the
    model's Python classes.
    """

    step_count: int
    guidance: float = 1.0
    has_embedded_guidance: bool = False
    model_names: Sequence[str] = ()
    lora_names: Sequence[str] = ()
    class_names: Sequence[str] = ()


def get_distillation_skip_reason(evidence: RunEvidence, model_kind: str = "auto") -> str | None:
    """Return the reason to skip the run, or None. `model_kind` is one of MODEL_KINDS."""
    validate_choice("model_kind", model_kind, MODEL_KINDS)
    if model_kind == "distilled":
        return "model_kind is distilled."
    step_score = _score_step_count(evidence.step_count)
    run_score = step_score - _score_guidance(evidence)
    lora_score, lora_name = _score_names(evidence.lora_names, _STRONG)
    if model_kind == "ordinary":
        # Workflows switch such a LoRA on and off, while model_kind stays the same.
        is_corroborated = lora_score == _STRONG and step_score and lora_score + run_score > 0
        if lora_score == _CONCLUSIVE or is_corroborated:
            return f"{lora_name} is a distillation LoRA. DCW Apply with a schedule corrects it."
        return None
    name_score, name = max(
        (lora_score, lora_name),
        _score_names(evidence.model_names, _CONCLUSIVE),
        _score_names(evidence.class_names, _STRONG),
    )
    if name_score + run_score <= 0:
        return None
    steps = f"{evidence.step_count} step{'' if evidence.step_count == 1 else 's'}"
    run = f"{steps} at CFG {evidence.guidance:g}"
    description = f"{name}, {run}" if name_score else run
    is_overridable = get_distillation_skip_reason(evidence, "ordinary") is None
    override = "set model_kind to ordinary" if is_overridable else "use DCW Apply with a schedule"
    return (
        f"this looks like a distilled (Turbo, Lightning) model: {description}. "
        f"If it is not, {override}."
    )


def estimate_step_count(sigmas: Sequence[float], conditions: Conditions) -> int:
    """Estimate the whole run's step count from one stage's `sigmas`, erring on the low side.

    The other stages are assumed to use this stage's longest step, measured in the model's
    timesteps. An img2img run has no earlier stage, since `conditions.resumes` is false for it.
    """
    stage_steps = max(0, len(sigmas) - 1)
    timesteps = [_find_timestep(sigma, conditions) for sigma in sigmas]
    longest_step = max((end - start for start, end in pairwise(timesteps)), default=0)
    if longest_step <= 0:
        return stage_steps
    remaining = _TIMESTEP_COUNT - timesteps[-1] + (timesteps[0] if conditions.resumes else 0)
    estimate = stage_steps + round(remaining / longest_step)
    return min(estimate, _MAX_RUN_TO_STAGE_RATIO * stage_steps)


def _find_timestep(sigma: float, conditions: Conditions) -> int:
    """Invert `percent_to_sigma`: 0 at the start of denoising, _TIMESTEP_COUNT at its end."""
    return bisect_left(
        range(_TIMESTEP_COUNT),
        True,
        key=lambda index: conditions.get_sigma_at_percent(index / _TIMESTEP_COUNT) <= sigma,
    )


def _score_step_count(step_count: int) -> int:
    if step_count < 10:
        return _STRONG
    return _WEAK if step_count < 16 else 0


def _score_guidance(evidence: RunEvidence) -> int:
    """Score the evidence against distillation. Distilled models run at CFG 1 to 2."""
    if evidence.guidance >= 4:
        return 2 * _STRONG
    if evidence.guidance > 2:
        return _STRONG
    return _WEAK if evidence.has_embedded_guidance else 0


def _score_names(paths: Sequence[str], model_name_score: int) -> tuple[int, str]:
    """Return the highest score among the file names of `paths`, and that name."""
    scores = {
        _DISTILLATION_METHOD_PATTERN: _CONCLUSIVE,
        _MODEL_NAME_PATTERN: model_name_score,
        _AMBIGUOUS_KEYWORD_PATTERN: _WEAK,
    }
    matches = [
        (score, name)
        for name in (PureWindowsPath(path).name for path in paths)
        for pattern, score in scores.items()
        if pattern.search(_NEGATED_PATTERN.sub("", _WORD_BOUNDARY.sub(" ", name).lower()))
    ]
    return max(matches, default=(0, ""))
