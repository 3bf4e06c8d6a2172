"""REGISTER: register a batch of one subject's groups with one method."""

from dataclasses import replace

from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.core.progress import logger
from regpipe.data.fingerprints import check_training_overlap
from regpipe.errors import InputError, ToolError
from regpipe.pipeline.jobs import RegisterJob
from regpipe.pipeline.tasks.aligned_subject import AlignedSubject
from regpipe.pipeline.tasks.batch import BatchWriter
from regpipe.pipeline.tasks.outputs import BatchOutput
from regpipe.pipeline.tasks.work_directory import (
    get_staged_paths,
    link_upstream_outputs,
)
from regpipe.registration.method import load_method


@link_upstream_outputs()
def register_batch(job: RegisterJob) -> None:
    """Write each group's result, and one table of their metrics."""
    subject = AlignedSubject(job)
    method = load_method(replace(job.options, weights=tuple(get_staged_paths(job).values())))
    # By subject, since a group may have none of the sessions that the method was trained on.
    trained = method.training_fingerprints
    overlap = check_training_overlap(trained, subject.state.fingerprints) if trained else []
    output = BatchOutput(job.method, training_subject=job.subject if overlap else None)
    batch = BatchWriter(job, subject.directory, output)
    for group in job.groups:
        try:
            registration = subject.register_sessions(group.sessions, method)
        except (InputError, ToolError) as error:  # the other groups of the batch are unaffected
            logger.warning("%s, %s: %s", group.name, job.method, error)
            output.failed[group.name] = str(error)
            continue
        registration = replace(registration, issues=tuple(dict.fromkeys([*overlap, *registration.issues])))
        batch.add_group(group.name, registration, compute_group_metrics(registration))
    batch.save_summary()
