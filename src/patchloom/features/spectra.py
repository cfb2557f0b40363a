"""Spectra of vibration: the power in frequency bands, and envelope spectra in orders of the shaft's speed."""

import torch
from torch import Tensor
from torch.nn import functional

from patchloom.data.shaft import FAULT_MULTIPLES, FORMS
from patchloom.nn.fourier import inverse_fft, rfft

WHITENED = 2
_BANDS = ((0.08, 1 / 3), (1 / 3, 2 / 3), (2 / 3, 1.01))  # as shares of half the sampling rate
_OVERSAMPLING = 2  # of an order spectrum, so that interpolating it keeps its peaks
HARMONICS, _SLIP = 3, 0.015  # rolling elements slip, so a fault's frequency is only near the one calculated


def centred(x: Tensor) -> Tensor:
    """float32 samples less their mean, with 0 where one is missing."""
    present = x.isfinite()
    x = torch.where(present, x, 0).clamp(-1e6, 1e6)
    return ((x - x.sum(-1, keepdim=True) / present.sum(-1, keepdim=True).clamp(min=1)) * present).float()


def power_spectrum(x: Tensor, length: int | None = None) -> Tensor:
    taper = torch.hann_window(int(x.shape[-1]) + 2, periodic=False, device=x.device)[1:-1]
    padded = functional.pad(x * taper, (0, (length or int(x.shape[-1])) - int(x.shape[-1])))
    return rfft(padded).square().sum(-1)


def band_powers(x: Tensor, count: int) -> Tensor:
    """From `centred` (..., L) samples to the log power in up to `count` equal bands."""
    power = power_spectrum(x)[..., 1:] / int(x.shape[-1])
    width = -(-int(power.shape[-1]) // count)
    bands = functional.pad(power, (0, -int(power.shape[-1]) % width)).unflatten(-1, (-1, width)).mean(-1)
    return (bands + 1e-6 * bands.mean(-1, keepdim=True) + 1e-12).log()


def _forms(x: Tensor, count: int) -> Tensor:
    """(B, C, the first `count` of FORMS, L)."""
    length = int(x.shape[-1])
    size = 2 ** (length - 1).bit_length()
    spectrum = rfft(functional.pad(x, (0, size - length)))
    magnitude = (spectrum.square().sum(-1, keepdim=True) + 1e-20).sqrt()
    frequency = torch.linspace(0, 1, int(spectrum.shape[-2]), device=x.device).unsqueeze(-1)
    # The floor keeps rounding errors in empty bins from being whitened into signal.
    filtered = [spectrum, spectrum / (magnitude + 1e-3 * magnitude.mean(-2, keepdim=True))]
    filtered += [spectrum * ((frequency >= low) & (frequency < high)) for low, high in _BANDS]
    # With no negative frequencies the inverse is the analytic signal, whose magnitude is the envelope.
    one_sided = functional.pad(torch.stack(filtered[: count - 1], 2), (0, 0, 0, size - int(spectrum.shape[-2])))
    analytic = inverse_fft(one_sided)[..., :length, :]
    envelopes = (analytic[..., 0].square() + analytic[..., 1].square() + 1e-30).sqrt()
    return torch.cat([x.unsqueeze(2), envelopes], 2)


def interpolate(values: Tensor, places: Tensor) -> Tensor:
    """(B, ..., n) values at (B, m) fractional places along their last axis. Places beyond the ends take the ends."""
    places = places.clamp(0, int(values.shape[-1]) - 1.001).reshape(-1, *[1] * (values.ndim - 2), int(places.shape[-1]))
    before = places.floor().long().expand(*values.shape[:-1], -1)
    low, high = values.gather(-1, before), values.gather(-1, before + 1)
    return low + (high - low) * (places - places.floor()).to(values.dtype)


def _even_angles(speed: Tensor) -> Tensor:
    """The places in (B, L) speeds at which the shaft has turned by equal angles, found by Newton's method."""
    speed = speed.clamp(min=0.2 * speed.mean(-1, keepdim=True).clamp(min=1e-9))
    angle = speed.cumsum(-1) - speed[:, :1]
    places = torch.arange(int(speed.shape[-1]), device=speed.device).to(speed.dtype).expand_as(speed)
    wanted = places * angle[:, -1:] / (int(speed.shape[-1]) - 1)
    for _ in range(4):
        places = places - (interpolate(angle, places) - wanted) / interpolate(speed, places)
    return places


def order_spectra(x: Tensor, speed: Tensor, forms: int = len(FORMS)) -> tuple[Tensor, Tensor]:
    """Amplitude spectra, (B, C, forms, bins), of `centred` (B, C, L) samples; and the bins in one order, (B, 1).

    `speed` is in revolutions a sample: (B, 1), or (B, L) to resample each window to even steps of the shaft's angle.
    """
    signals, size = _forms(x, forms), _OVERSAMPLING * 2 ** (int(x.shape[-1]) - 1).bit_length()
    if int(speed.shape[-1]) > 1:
        signals = interpolate(signals, _even_angles(speed))
    return (power_spectrum(signals - signals.mean(-1, keepdim=True), size) + 1e-30).sqrt(), size * speed.mean(-1, True)


def at_orders(spectra: Tensor, bins_per_order: Tensor, orders: Tensor, widths: Tensor | float, points: int) -> Tensor:
    """The highest amplitude within `widths` on each side of each of the (B or 1, n) orders."""
    near = (orders + widths * torch.linspace(-1, 1, points, device=orders.device)[:, None, None]).permute(1, 2, 0)
    return interpolate(spectra, near.flatten(1) * bins_per_order).unflatten(-1, (-1, points)).amax(-1)


def noise_floor(spectra: Tensor, bins_per_order: Tensor, highest: Tensor | float) -> Tensor:
    """The geometric mean amplitude up to an order, which a few peaks hardly move."""
    orders = torch.linspace(0.02, 1, 256, device=spectra.device) * highest
    return interpolate(spectra, orders * bins_per_order).log().mean(-1, keepdim=True).exp()


def fault_peaks(spectra: Tensor, bins_per_order: Tensor, frequencies: Tensor, slip: float = _SLIP) -> Tensor:
    """For (B, faults) frequencies in orders: (B, C, forms, faults, harmonics) peaks, over the noise around each.

    The peaks of a frequency that is unknown, and so 0, are 0.
    """
    multiples = torch.tensor(list(FAULT_MULTIPLES.values()), device=spectra.device).unsqueeze(-1)
    orders = (frequencies.unsqueeze(-1) * multiples * torch.arange(1, HARMONICS + 1, device=spectra.device)).flatten(1)
    nearby = (0.5 * orders).clamp(max=1).unsqueeze(-1) * torch.linspace(-1, 1, 32, device=spectra.device)
    around = (orders.unsqueeze(-1) + nearby).flatten(1)
    floor = interpolate(spectra, around * bins_per_order).log().unflatten(-1, (-1, 32)).mean(-1).exp()
    peaks = at_orders(spectra, bins_per_order, orders, slip * orders, 9) / floor
    return (peaks * (orders > 0)[:, None, None]).unflatten(-1, (-1, HARMONICS))
