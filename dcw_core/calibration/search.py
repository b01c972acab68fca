"""The paper's own search for its two λ (Appendix G)."""

import math
from collections.abc import Callable


def search_two_stage(
    get_loss: Callable[[float, float], float], low: float, high: float, max_trials: int
) -> tuple[float, float]:
    """Minimise `get_loss(low, high)` from these initial values, in at most `max_trials` calls.

    It searches `low` in steps of 0.01 and then 0.001, and then `high` in the same way.
    """
    losses: dict[tuple[int, int], float] = {}  # By (low, high) in thousandths.

    def evaluate(point: tuple[int, int], trial_limit: int) -> float:
        if point not in losses and len(losses) < trial_limit:
            losses[point] = get_loss(point[0] / 1000, point[1] / 1000)
        return losses.get(point, math.inf)

    # The paper starts at high = 0. The low band then overshoots, to make up the missing variance.
    initial_high, low_trials = round(1000 * high), max_trials * 3 // 5
    best_low = _minimize_line(lambda x: evaluate((x, initial_high), low_trials), round(1000 * low))
    best_high = _minimize_line(lambda x: evaluate((best_low, x), max_trials), initial_high)
    return best_low / 1000, best_high / 1000


def _minimize_line(get_loss: Callable[[int], float], start: int) -> int:
    best = start
    for stride in (10, 1):
        direction = stride if get_loss(best) > get_loss(best + stride) else -stride
        while get_loss(best + direction) < get_loss(best):
            best += direction
    return best
