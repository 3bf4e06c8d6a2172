"""The results of one subject's groups with one method, which both REGISTER and GROWTH write."""

from pathlib import Path

from regpipe.comparison.metrics.group import Metric
from regpipe.data.registration import Registration
from regpipe.io.tables import write_table
from regpipe.pipeline.jobs import GrowthJob, RegisterJob
from regpipe.pipeline.result import write_result
from regpipe.pipeline.tasks.columns import COHORT_METRIC_COLUMNS
from regpipe.pipeline.tasks.outputs import BatchOutput
from regpipe.pipeline.tasks.work_directory import INTERMEDIATE, write_task_output
from regpipe.report.section import Section


class BatchWriter:
    """Writes each group's result as it is added, and the batch's summary and metrics in `save_summary`."""

    def __init__(self, job: GrowthJob | RegisterJob, subject_directory: Path, output: BatchOutput) -> None:
        self._job, self._directory, self._output = job, subject_directory / "groups", output
        self._rows: list[list[object]] = []

    def add_group(self, name: str, registration: Registration, metrics: list[Metric]) -> None:
        subject, method, is_compact = self._job.subject, self._output.method, self._job.group_outputs == "compact"
        section, title = Section(registration, [], metrics), None if is_compact else subject
        write_result(registration, self._directory / name / method, section, title=title, compact=is_compact)
        self._output.finished[name] = registration.provenance
        for metric in () if self._output.training_subject else metrics:
            session = registration.scans[metric.scan - 1].session.label if metric.scan else ""
            self._rows.append([subject, name, method, session, *metric.to_row(), registration.variant])

    def save_summary(self) -> list[Path]:
        """Returns the paths of all that the batch wrote."""
        write_table(metrics_path := INTERMEDIATE / "metrics.csv", COHORT_METRIC_COLUMNS, self._rows)
        return [self._directory, metrics_path, write_task_output("batch", self._output)]
