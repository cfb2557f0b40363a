"""Every member that a classifier or a regressor may have."""

from patchloom.windows.members.base import WindowMember
from patchloom.windows.members.envelope import BearingPeaks, Envelope
from patchloom.windows.members.ridge import KernelRidge
from patchloom.windows.members.transformer import Transformer
from patchloom.windows.members.trees import SummaryTrees

# The transformer comes first.
MEMBERS: list[type[WindowMember]] = [Transformer, KernelRidge, SummaryTrees, Envelope, BearingPeaks]
