"""The preprocessing of each session on its own. Every command runs these stages, and a Nextflow task runs a subset.

The stages import their algorithms on first use, so that a prepared series does not load scipy.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from typing import Literal, get_args

from regpipe.core.progress import report_progress
from regpipe.core.threads import parallel_map
from regpipe.core.tools import require_tools
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.quality.brain_coverage import restrict_brain_to_image
from regpipe.preprocessing.quality.coverage import check_tumor_coverage
from regpipe.preprocessing.quality.primary_contrast import check_primary_contrast
from regpipe.preprocessing.quality.slices import check_slice_spacing
from regpipe.preprocessing.segmentation.segmenters import Segmenter, select_segmenters
from regpipe.preprocessing.segmentation.tissue.labels import TISSUE_TOOLS, segment_tissue

Stage = Literal["coregistration", "segmentation", "normalization", "tissue"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def check_requirements(options: Options) -> None:
    """Report a missing tissue tool or a damaged model before any image is read."""
    require_tools([TISSUE_TOOLS[options.tissue]] if options.tissue in TISSUE_TOOLS else [])
    select_segmenters(options.models, options.tumor_model)


def preprocess_sessions(
    sessions: Sequence[Session],
    options: Options,
    stages: Collection[Stage] = STAGES,
    segmenters: Sequence[Segmenter] | None = None,
) -> list[Session]:
    """Run `stages` on one subject's sessions, and return them with the results and their quality issues.

    A stage skips the sessions that already have its output. A secondary contrast that cannot be coregistered is
    dropped, unless `options.contrasts` names it. `segmenters` default to those that `options` name.

    Raises:
        ImplausibleError: If a session is unusable, as when it has no brain mask and none can be estimated.
    """
    sessions, keeps_own_grid = list(sessions), options.space == "auto" and is_prepared(sessions)

    def run_stage(title: str, stage: Callable[[Session], Session], is_pending: Callable[[Session], object]) -> None:
        indices = [index for index, session in enumerate(sessions) if is_pending(session)]
        completed = count(1)

        def run_session(index: int) -> None:
            sessions[index] = stage(sessions[index])
            report_progress(title, next(completed), len(indices))

        if indices:
            report_progress(title, 0, len(indices))
            parallel_map(run_session, indices)

    if segmenters is None:
        segmenters = select_segmenters(options.models, options.tumor_model) if "segmentation" in stages else []
    for segmenter in segmenters:
        if any(segmenter.can_supply_mask(session.masks, session.images) for session in sessions):
            segmenter.check_model()
            require_tools([segmenter.tool])

    if "coregistration" in stages:
        stage = partial(_coregister_contrasts, required_contrasts=options.contrasts)
        run_stage("Coregistering contrasts", stage, lambda s: s.secondary_images.keys() - s.coregistered)
    for segmenter in segmenters:
        report_progress(f"Running {segmenter.tool.name}")
        sessions[:] = (_segment_mask(session, segmenter, options.device) for session in sessions)  # serial, for memory
    if "normalization" in stages:
        run_stage("Preprocessing", _normalize_session, lambda s: not keeps_own_grid and s.template_affine is None)
        sessions[:] = parallel_map(check_session, sessions)
    if "tissue" in stages and options.tissue != "none":
        run_stage("Segmenting tissue", partial(_segment_tissue, method=options.tissue), lambda s: not s.tissue_labels)
    return sessions


def is_prepared(sessions: Sequence[Session]) -> bool:
    """Whether all sessions have a brain mask and share one grid."""
    return all(session.brain_mask and session.image.grid.matches(sessions[0].image.grid) for session in sessions)


def _coregister_contrasts(session: Session, required_contrasts: Collection[str]) -> Session:
    from regpipe.preprocessing.coregistration.contrasts import coregister_contrasts

    return coregister_contrasts(session, required_contrasts)


def _segment_mask(session: Session, segmenter: Segmenter, device: str) -> Session:
    if segmenter.mask in session.masks:
        return session
    if cause := segmenter.explain_missing_contrasts(session.images):
        return session.add_issue("segmentation", cause)
    return segmenter.segment(session, device)


def _normalize_session(session: Session) -> Session:
    from regpipe.preprocessing.normalization import normalize_session

    return normalize_session(session)


def check_session(session: Session) -> Session:
    """The checks that need no other session. `session` must have a brain mask."""
    for check in (restrict_brain_to_image, check_slice_spacing, check_primary_contrast, check_tumor_coverage):
        session = check(session)
    return session


def _segment_tissue(session: Session, method: str) -> Session:
    try:
        return segment_tissue(session, method)
    except ImplausibleError as error:  # registration does not need the labels
        return session.add_issue("tissue", f"has no tissue labels: {str(error).removeprefix(f'{session.name}: ')}")
