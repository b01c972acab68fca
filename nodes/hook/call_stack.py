"""The call sites between a sampler function and the hook.

A model call's arguments do not say whether it starts a step: Heun's second stage has the state and
the σ that Euler's next step has, and Detail Daemon shifts every σ. A dry run could count the
stages, but not of a sampler that needs the real model or adapts its steps. The call site tells.
"""

import sys
from types import CodeType, FrameType
from typing import NamedTuple


class CallSite(NamedTuple):
    """A function, and the bytecode offset of a call in it."""

    code: CodeType
    offset: int


def get_call_stack(root: CodeType) -> list[CallSite]:
    """The sites below the function `root`, outermost first. It keeps no frame or tensor alive."""
    frame: FrameType | None = sys._getframe(1)
    sites = []
    while frame is not None and frame.f_code is not root:
        sites.append(CallSite(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return sites[::-1]


def find_loop_site(model_stack: list[CallSite], report_stack: list[CallSite]) -> CallSite:
    """The model call's site in the sampling loop, which is where the two stacks diverge."""
    pairs = zip(model_stack, report_stack, strict=False)
    return next(model_site for model_site, report_site in pairs if model_site != report_site)
