"""Every member that a forecaster may have, beside a backbone."""

from patchloom.forecasting.members.base import ForecastMember
from patchloom.forecasting.members.naive import SeasonalNaive
from patchloom.forecasting.members.ridge import LagRidge
from patchloom.forecasting.members.smoothing import Smoothing
from patchloom.forecasting.members.transformer import Transformer

MEMBERS: list[type[ForecastMember]] = [Transformer, LagRidge, Smoothing, SeasonalNaive]  # the transformer stays first
