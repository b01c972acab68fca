"""The controller's two networks, and their weights file."""

import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from .step_features import STEP_FEATURE_COUNT, StepFeatures
from .terms import BAND_FEATURE_COUNT, TERM_NAMES

WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
LEVEL_COUNT = 3
PLACEMENT_FEATURE_COUNT = 9
# No weight exceeds this multiple of its term's entry in `StepFeatures.term_scales`.
MAX_OUTPUT = 3.0


@dataclass(frozen=True)
class ControllerConfig:
    """Each `use_` field is True in the shipped weights, and False in one ablation."""

    width: int = 128
    use_statistics: bool = True
    use_bands: bool = True
    use_paper_term: bool = True


class Controller(nn.Module):
    """Two MLPs: `weighting` gives the terms' weights, and `placement` the density of steps.

    All bands share `weighting`, so it identifies a band by its statistics and not by its index.
    """

    def __init__(self, config: ControllerConfig) -> None:
        super().__init__()
        self.config = config
        self.level_count = LEVEL_COUNT if config.use_bands else 0
        input_size = STEP_FEATURE_COUNT + 2 * BAND_FEATURE_COUNT
        self.weighting = _build_mlp(input_size, config.width, 3, len(TERM_NAMES))
        self.placement = _build_mlp(PLACEMENT_FEATURE_COUNT, 32, 2, 1)

    def forward(self, step: StepFeatures, band_features: Tensor) -> Tensor:
        """Return the weights of one step, as [batch, band, term].

        Args:
            step: The step, with a batch size of 1 or that of `band_features`.
            band_features: [batch, band + 1, BAND_FEATURE_COUNT], from `get_band_features`.
        """
        if not self.config.use_statistics:
            one_hot = torch.eye(*band_features.shape[1:], device=band_features.device)
            band_features = one_hot.expand_as(band_features)
        bands, full_band = band_features[:, :-1], band_features[:, -1:]
        shared = step.features[:, None].expand(*bands.shape[:2], -1)
        outputs = self.weighting(torch.cat([shared, bands, full_band.expand_as(bands)], 2))
        weights = MAX_OUTPUT * torch.tanh(outputs / MAX_OUTPUT) * step.term_scales[:, None]
        if not self.config.use_paper_term:
            weights = nn.functional.pad(weights[..., 1:], (1, 0))
        return weights


def load_controller(device: torch.device, path: Path | None = None) -> Controller:
    """Return the controller in `path`, by default the shipped one. It is cached per device."""
    return _load_controller(device, path or WEIGHTS_PATH)


def save_controller(controller: Controller, path: Path) -> None:
    save_file(controller.state_dict(), path, {"config": json.dumps(asdict(controller.config))})


@lru_cache(maxsize=8)
def _load_controller(device: torch.device, path: Path) -> Controller:
    # The meta device initialises nothing, so the user's random stream is not advanced.
    with safe_open(path, framework="pt") as file, torch.inference_mode(False):
        with torch.device("meta"):
            controller = Controller(ControllerConfig(**json.loads(file.metadata()["config"])))
        state = {name: file.get_tensor(name).to(device) for name in file.keys()}  # noqa: SIM118
        controller.load_state_dict(state, assign=True)
    return controller.requires_grad_(False)


def _build_mlp(input_size: int, width: int, depth: int, output_size: int) -> nn.Sequential:
    layers = nn.Sequential()
    for size in [input_size, *[width] * (depth - 1)]:
        layers.extend([nn.Linear(size, width), nn.SiLU()])
    output = nn.Linear(width, output_size)
    # An untrained controller is Euler, on evenly subsampled steps.
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return layers.append(output)
