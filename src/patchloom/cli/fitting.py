"""What every `patchloom fit` does around its model: check, train alone or under torchrun, save and report."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import exit_if_unread, is_follower, print_evaluation, tell, under_torchrun
from patchloom.errors import InputError, listed
from patchloom.scoring.tables import check_report

if TYPE_CHECKING:
    from patchloom.scoring.evaluation import Evaluation
    from patchloom.scoring.holdout import Fitter


def check_out(out: Path, report: Path | None) -> None:
    from patchloom.store.folder import check_destination

    if not is_follower():
        check_destination(out)
        check_report(report)


def fitter_for(kind: Any, arguments: dict[str, Any], **ways: Any) -> "Fitter":
    from patchloom.scoring.holdout import Fitter, Protocol

    model = kind(**options.given(**{name: arguments[name] for name in kind().get_params()}))
    return Fitter(model, Protocol(refit=arguments["refit"], **ways))


def run(fitter: "Fitter", fit: Callable[[Any], "Evaluation"], data: Any, arguments: dict[str, Any]) -> None:
    """Fit, save and report. Under torchrun the first worker alone writes."""
    out, report = Path(arguments["out"]), arguments.get("report")
    if recordings := data if isinstance(data, list) else getattr(data, "recordings", None):
        from patchloom.data.schema import commonest_channels

        tell(f"channels: {listed(commonest_channels(recordings).channels, 40)}")
    if not under_torchrun():
        _finish(fitter, _interruptible(fitter, partial(fit, data), out), out, arguments["json"], report)
        return

    import joblib

    from patchloom.store.resume import ResumeStore
    from patchloom.training.team import teamwork

    with teamwork(arguments["device"]) as team:
        team.check_same(job := joblib.hash([arguments, data, team.size, patchloom.__version__]))
        team.progress = None if team.rank else ResumeStore(out, job, resume=True)
        fitter.template.progress = False if team.rank else fitter.template.progress
        result = fit(data)
    if team.progress is not None:
        _finish(fitter, result, out, arguments["json"], report, team.progress.finish)


def _interruptible(fitter: "Fitter", fit: Callable[[], "Evaluation"], out: Path) -> "Evaluation":
    """Ctrl-C saves the best weights so far, but never over a finished model."""
    try:
        return fit()
    except KeyboardInterrupt:
        if fitter.model is not None:
            beside = (Path(f"{out.resolve()}.interrupted-{number}") for number in count(1))
            out = next(path for path in beside if not path.exists()) if out.exists() else out
            fitter.model.stopped_ = "interrupted"
            fitter.model.save(out)
            tell(f"interrupted: the best weights so far are in {out}, marked as such")
        raise


def _finish(
    fitter: "Fitter",
    result: "Evaluation",
    out: Path,
    as_json: bool,
    report: str | None,
    once_saved: Callable[[], None] = lambda: None,
) -> None:
    model = fitter.model
    try:
        model.save(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from error
    once_saved()
    tell(model.describe())
    if model.stopped_:
        result.notes.append("the time limit cut training short")
    data = "normal running" if model.kind == "detector" else "data"
    refitted = f"then refitted on all the {data}" if fitter.protocol.refits else "the very model scored, not refitted"
    print_evaluation(result, as_json, f"Saved {out} ({refitted})")
    if report is not None:
        result.report(report, f"{out.resolve().name}: {model.describe()}")
    exit_if_unread(result.unread)
