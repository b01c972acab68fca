"""Distances from a reference solution."""

from dcw_core import split_bands


def compute_median_snr(samples, reference):
    """The median image's signal-to-noise ratio, in dB."""
    signal, error = (x.square().flatten(1).mean(1) for x in (reference, samples - reference))
    return float(10 * (signal / error).log10().median())


def compute_rms_error(samples, reference):
    """The mean absolute log of the four Haar bands' RMS ratios."""
    bands = zip(split_bands(samples, 3), split_bands(reference, 3), strict=True)
    return (
        sum(abs(float((band.std() / reference_band.std()).log())) for band, reference_band in bands)
        / 4
    )
