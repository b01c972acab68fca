"""Bias Probe's panels: the paper's Fig. 1c, whole and per band, its Fig. 6 and its Fig. 1b."""

from torch import Tensor

from ..diagnostics.bias import NOISE_FACTORS, BiasReport
from . import charts


def draw_bias_chart(bias: BiasReport) -> Tensor:
    runs = {"clean images, noised": bias.forward, "without DCW": bias.baseline}
    runs |= {"with DCW": bias.corrected} if bias.corrected else {}

    def plot_values(title: str, quantity: str) -> charts.Panel:
        lines = {name: [getattr(step, quantity) for step in run] for name, run in runs.items()}
        return charts.Panel(title, lines)

    def plot_errors(title: str, quantity: str) -> charts.Panel:
        lines = {
            name: [100 * error for error in bias.get_relative_errors(run, quantity)]
            for name, run in runs.items()
        }
        return charts.Panel(f"Excess noise{title}, in %", lines, min_axis_limit=1)

    panels = [
        plot_values("Noise that the model finds", "noise"),
        plot_errors("", "noise"),
        plot_errors(" in shapes", "low"),
        plot_errors(" in detail", "high"),
        plot_values("Mean square of the predicted image", "denoised"),
        charts.Panel(
            f"Noise found at step {bias.fixed_step + 1}",
            {"": bias.noise_response},
            x_label="noise given ÷ noise expected",
            x=NOISE_FACTORS,
        ),
    ]
    note = f"{bias.summary} Below, closer to the grey line is not always a better image."
    return charts.draw_chart("Bias Probe", note, panels, columns=2)
