"""Measuring a registration, and saving it as a result directory."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import nibabel as nib

from regpipe.comparison.metrics.group import compute_group_metrics, write_metrics
from regpipe.core.progress import report_progress
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.core.version import __version__
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue, log_issues
from regpipe.data.registration import Registration
from regpipe.errors import InputError
from regpipe.io.derivatives import find_subject_directory
from regpipe.io.images.nifti import to_nifti, write_quantized
from regpipe.io.images.reader import ImageSource
from regpipe.io.maps import read_atlas
from regpipe.io.outputs import write_metadata
from regpipe.io.result import (
    FORMAT,
    GROUP_FILE_NAMES,
    REPORT_NAME,
    RESULT_MANIFEST,
    describe_mean_grid,
    get_scan_file_name,
    open_result_directory,
)
from regpipe.io.result_sessions import build_session_writers, describe_checks, describe_session
from regpipe.io.tables import write_table
from regpipe.pipeline.input_lists import DateList, ImageList, split_by_scan
from regpipe.pipeline.redaction import redact_issues
from regpipe.pipeline.replacing import add_atlas, replace_inputs
from regpipe.pipeline.scan_outputs import Writer, build_compact_writers, build_scan_writers
from regpipe.report.section import Section

if TYPE_CHECKING:
    import pandas as pd

    from regpipe.growth.study.tables import Study

ACROSS_SURGERY_NOTE = (
    "Growth was not measured: a surgery lies between these scans, "
    "and what a resection removes and releases is not growth."
)
_SCAN_VOLUMES = ("warped", "warped_brain", "warped_tumor", "jacobian", "unmatched")
_GROWTH_VOLUMES = ("infiltration", "log_jacobian")


class Result(Registration):
    """What `regpipe.register` and `regpipe.load` return."""

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        report: bool = True,
        across_surgery: bool = False,
        manifest_name: str = RESULT_MANIFEST,
    ) -> Path:
        """Write the result to `directory`, and return the path of result.json.

        `report` adds the metrics, the page, and the growth unless the scans lie `across_surgery`.
        """
        result = replace(self, across_surgery=self.across_surgery or across_surgery, issues=_redact_issues(self))
        with limit_threads(self.threads):
            section = measure_registration(result) if report else None
            log_issues(section.growth_issues if section else ())
            return write_result(
                result,
                Path(directory),
                section,
                title="Registered scans",
                notes=[ACROSS_SURGERY_NOTE] if result.across_surgery else [],
                manifest_name=manifest_name,
                with_sessions=True,
            )

    def get_table(self, name: str = "growth") -> "pd.DataFrame":
        """The table that `save` writes as `name`.csv, such as "growth", "volumes" or "lesions". It may have no rows."""
        from regpipe.pipeline.data_frames import build_data_frame

        return build_data_frame(self._section, name)

    def get_image(self, key: str, scan: int | None = None) -> nib.Nifti1Image:
        """The "mean", or a volume in the mean space of the scan with this number from 1, by its key in result.json."""
        if key == "mean":
            return to_nifti(self.mean.data, self.mean.grid)
        if key not in (*_SCAN_VOLUMES, *_GROWTH_VOLUMES):
            raise InputError(f"image {key!r} is unknown: choose mean, {', '.join((*_SCAN_VOLUMES, *_GROWTH_VOLUMES))}")
        if scan is None or not 1 <= scan <= len(self.scans):
            raise InputError(f"image {key!r} needs a scan number from 1 to {len(self.scans)}, not {scan}")
        with limit_threads(self.threads):
            if key in _SCAN_VOLUMES:
                volume = getattr(self.scans[scan - 1], key)
            else:
                volume = next((getattr(g, key) for g in self._section.growths if g.later == scan - 1), None)
        if not volume:
            raise InputError(f"scan {scan} has no image {key!r}")
        return to_nifti(volume.data, volume.grid)

    def replace_inputs(
        self,
        *,
        tumor_masks: ImageList = None,
        brain_masks: ImageList = None,
        label_scheme: str | None = None,
        dates: DateList = None,
        atlas: "ImageSource | None" = None,
        regions: ImageList = None,
        dose: ImageList = None,
        prescribed_dose: float | None = None,
        target: ImageList = None,
        screening: bool = True,
    ) -> Self:
        """The same transforms with other inputs, given as to `regpipe.register`. None keeps what the result has."""
        if prescribed_dose is not None and dose is None:
            raise InputError("--prescribed-dose: needs --dose, as the result stores only the relative dose")
        if atlas is not None and not self.is_in_icbm:
            raise InputError("--atlas: the result is not in ICBM space; register with --atlas, or give --regions")
        options = Options(label_scheme=label_scheme, prescribed_dose=prescribed_dose, screening=screening)
        masks = {"tumor_mask": tumor_masks, "brain_mask": brain_masks}
        inputs = split_by_scan(len(self.scans), date=dates, regions=regions, dose=dose, target=target, **masks)
        with limit_threads(self.threads):
            result = replace_inputs(self, inputs, options)
            result = result if atlas is None else add_atlas(result, read_atlas(atlas))
        log_issues(issue for issue in result.issues if issue not in self.issues or issue.check == "restored_masks")
        return result

    @cached_property
    def _section(self) -> Section:
        with limit_threads(self.threads):
            section = measure_registration(self)
        log_issues(section.growth_issues)
        return section


def _redact_issues(registration: Registration) -> tuple[QualityIssue, ...]:
    """The issues with each input's path replaced by its session and column."""
    names = {
        str(path): f"{column} of {registration.get_session_name(index)}"
        for index, scan in enumerate(registration.scans)
        for column, path in scan.session.paths.items()
    }
    return redact_issues(registration.issues, names)


def measure_registration(registration: Registration, *, with_growth: bool = True) -> Section:
    """Compute the metrics, and optionally the growth and the study's tables."""

    def compute_study() -> "Study":
        from regpipe.growth.study.tables import measure_study  # scipy loads while the metrics are computed

        return measure_study(registration)

    report_progress("Measuring")
    if not with_growth:
        return Section(registration, [], compute_group_metrics(registration))
    tasks: list[Callable[[], Any]] = [lambda: compute_group_metrics(registration), compute_study]
    metrics, study = parallel_map(lambda task: task(), tasks)
    return Section(registration, study.growths, metrics, study.tables, study.issues)


def write_result(
    registration: Registration,
    directory: Path,
    section: Section | None,
    *,
    title: str | None = None,
    notes: Sequence[str] = (),
    manifest_name: str = RESULT_MANIFEST,
    with_sessions: bool = False,
    compact: bool = False,
) -> Path:
    """Replace any result in `directory`, and return the path of the new manifest.

    `section` holds the measurements, if any. With a `title`, a page is written that starts with `notes` and the
    quality issues. `with_sessions` stores the masks and maps, which a cohort's results share through `SessionFiles`.
    A `compact` result has fields in reduced precision, and no images.
    """
    growth_issues = section.growth_issues if section else ()
    issues = [*registration.issues, *growth_issues]
    group_writers = _build_group_writers(registration, directory, section, title, [*notes, *map(str, issues)])
    if not compact:
        group_writers["mean"] = lambda path: write_quantized(path, registration.mean)
    group_files = {key: GROUP_FILE_NAMES[key] for key in group_writers}
    writers = {group_files[key]: writer for key, writer in group_writers.items()}
    growths, entries = {growth.later: growth for growth in section.growths} if section else {}, []
    for number, scan in enumerate(registration.scans, 1):
        image_path = scan.session.paths.get(scan.session.primary_column)
        entry = {"image": _make_relative(image_path, directory)} if image_path else {}
        session_writers = build_session_writers(scan.session) if with_sessions else {}
        scan_writers = build_compact_writers(scan) if compact else build_scan_writers(scan, growths.get(number - 1))
        for key, writer in (scan_writers | session_writers).items():
            entry[key] = get_scan_file_name(number, key)
            writers[entry[key]] = writer
        entries.append(entry)

    inputs = [path for scan in registration.scans for path in scan.session.paths.values()]
    output = open_result_directory(directory, inputs)
    output.check(writers)
    report_progress("Writing")
    with output.write(manifest_name) as temporary_directory:
        parallel_map(lambda name: writers[name](temporary_directory / name), writers)
        manifest = _describe_registration(registration, growth_issues, with_sessions) | group_files | {"scans": entries}
        manifest |= describe_mean_grid(registration.scans[0].grid) if compact else {}
        write_metadata(temporary_directory / manifest_name, FORMAT, manifest)
    return directory / manifest_name


def _describe_registration(
    registration: Registration, growth_issues: Sequence[QualityIssue], with_sessions: bool
) -> dict[str, Any]:
    """`growth_checks` tells `regpipe.load` which issues to drop, as measuring finds them again."""
    sessions = [scan.session for scan in registration.scans]
    visits = [
        {"session": s.label, "date": s.date and str(s.date), "sources": s.sources, "affine": scan.affine}
        | describe_checks(s)
        | (describe_session(s) if with_sessions else {})
        for s, scan in zip(sessions, registration.scans, strict=True)
    ]
    return {
        "method": registration.method,
        **registration.provenance,
        "regpipe": __version__,
        "space": "icbm" if registration.is_in_icbm else "scans",
        "visits": visits,
        "across_surgery": registration.across_surgery,
        "issues": list(map(asdict, (*registration.issues, *growth_issues))),
        "growth_checks": sorted({issue.check for issue in growth_issues}),
    }


def _build_group_writers(
    registration: Registration, directory: Path, section: Section | None, title: str | None, notes: Sequence[str]
) -> dict[str, Writer]:
    """A writer for each file that a result has once, by its key in the manifest. The slowest comes first."""
    writers: dict[str, Writer] = {}
    if section:
        if title:
            writers["report"] = lambda path: _write_page(path, directory, title, section, notes)
        if section.growths:
            from regpipe.growth.table import write_growth

            writers["growth"] = lambda path: write_growth(path, registration, section.growths)
        for name, rows in section.tables.items():
            writers[name] = partial(_write_study_table, name, rows)
        writers["metrics"] = lambda path: write_metrics(path, section.metrics)
    return writers


def _write_study_table(name: str, rows: list[list[str]], path: Path) -> None:
    from regpipe.growth.study.tables import TABLE_COLUMNS

    write_table(path, TABLE_COLUMNS[name], rows)


def _write_page(path: Path, directory: Path, title: str, section: Section, notes: Sequence[str]) -> None:
    """If the result's `directory` lies in a cohort's, the page is named after it and links to the pages above it."""
    from regpipe.report.subject import write_subject_page  # Jinja loads while the images are written

    parent_pages = []
    if subject_directory := find_subject_directory(directory := directory.resolve()):
        _, *names = parts = directory.relative_to(subject_directory).parts
        title, subject_page = ", ".join(names), "../" * len(parts) + REPORT_NAME
        parent_pages = [("Cohort", f"../{subject_page}"), (subject_directory.name, subject_page)]
    write_subject_page(path, title, [section], parent_pages=parent_pages, notes=notes)


def _make_relative(path: Path, directory: Path) -> str:
    """The ".." steps start from the real `directory`, not from a link to it. Other links in `path` are kept."""
    relative = os.path.relpath(path.parent.resolve() / path.name if ".." in path.parts else path, directory.resolve())
    # A bare name of this form would mark the file as the result's own, which the next result deletes.
    return f"./{relative}" if relative.endswith("_image.nii.gz") and "/" not in relative else relative
