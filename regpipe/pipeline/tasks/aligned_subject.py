"""A subject as the tasks after ALIGN read it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from regpipe.core.cache import MemoryCache
from regpipe.core.threads import parallel_map
from regpipe.data.registration import Registration
from regpipe.data.session import Session
from regpipe.io.derivatives import SessionFiles, get_subject_directory, load_alignment
from regpipe.pipeline.jobs import AlignJob, SubjectJob
from regpipe.pipeline.tasks.work_directory import RESULTS, read_task_output
from regpipe.registration.group import register_group
from regpipe.registration.method import Method
from regpipe.registration.stack import SharedWork, compute_stack_grid

_CACHE_BYTES = 1_500_000_000  # with a triplet's own arrays, within the request in conf/resources.config


class AlignedSubject:
    """The job's subject, within `link_upstream_outputs`. Its groups share their sessions and features."""

    def __init__(self, job: SubjectJob) -> None:
        self.state = read_task_output(f"subjects/{job.label}", AlignJob)
        self.directory = get_subject_directory(RESULTS, job.subject)
        self._cache = MemoryCache(_CACHE_BYTES)
        self._intervals = [tuple(interval.sessions) for interval in self.state.build_grouping().intervals]
        self._get_shared_work = cache(self._create_shared_work)

    def register_sessions(self, labels: Sequence[str], method: Method) -> Registration:
        alignment = replace(load_alignment(self.directory, labels), issues=self.state.history.get_issues(None))
        interval = next(interval for interval in self._intervals if set(labels) <= set(interval))
        shared = self._get_shared_work(interval) if len(labels) < len(interval) else None
        sessions = parallel_map(self._get_session if shared else self._load_session, labels)
        registration = register_group(sessions, alignment, method, shared)
        return replace(registration, across_surgery=self.state.rules.across_surgery)

    def _create_shared_work(self, interval: Sequence[str]) -> SharedWork:
        """The grid is the whole interval's, so that a group's result does not depend on its batch."""
        masks = [SessionFiles(self.directory, label).read_brain_mask() for label in interval]
        return SharedWork(compute_stack_grid(masks, load_alignment(self.directory, interval)), self._cache)

    def _get_session(self, label: str) -> Session:
        return self._cache.get_value(label, lambda: self._load_session(label))

    def _load_session(self, label: str) -> Session:
        history = self.state.history
        date = next(record.date for record in history.records if record.session == label)
        session = replace(SessionFiles(self.directory, label).load(), date=date, issues=history.get_issues(label))
        state = self.state
        session = replace(session, measurements=state.measurements[label], spacing_factors=state.spacing_factors[label])
        _ = session.normalized  # so that the cache counts its size
        return session
