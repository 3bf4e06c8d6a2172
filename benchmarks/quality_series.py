"""The valid series on which `quality.py` measures the quality checks."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.io.session import read_session
from regpipe.preprocessing.session import preprocess_sessions
from regpipe.simulation.subject import SimulatedSubject

type Loader = Callable[[], list[Session]]

VOLUME_FIELDS = ("image", "corrected_image", "brain_mask", "tumor_mask")
_MARGIN_MM = 14


def map_volumes(
    session: Session, function: Callable[[Volume], Volume], names: Sequence[str] = VOLUME_FIELDS
) -> Session:
    return replace(session, **{name: function(getattr(session, name)) for name in names if getattr(session, name)})


def add_noise(session: Session, sigma: float = 0.05) -> Session:
    gain = 1 + sigma * np.random.default_rng(0).standard_normal(session.image.grid.shape, np.float32)
    return map_volumes(session, lambda volume: volume.with_data(volume.data * gain), VOLUME_FIELDS[:2])


def read_raw_series(file_sets: list[dict[str, Path]]) -> list[Session]:
    return preprocess_sessions(list(map(read_session, file_sets)), Options(), ["normalization"])


def read_stripped_session(directory: Path, contrast: str = "flair") -> Session:
    session = read_session({"flair": directory / f"{contrast}.nii.gz", "tumor_mask": directory / "seg.nii.gz"})
    assert session.tumor_mask
    return replace(session, brain_mask=session.image.with_data((session.image.data > 0) | session.tumor_mask.data))


def build_deformed_pair(directory: Path, contrast: str) -> list[Session]:
    """A single real scan, and a noisy copy that is deformed by up to 2 mm along each axis."""
    session = read_stripped_session(directory, contrast)
    grid = session.image.grid
    field = DisplacementField.from_function(lambda p: p + 2 * np.sin(p[[1, 2, 0]] / 12), grid.with_spacing(4))
    return [session, add_noise(map_volumes(session, lambda volume: warp_volume(volume, field, grid)))]


def simulate_subject(seed: int) -> list[Session]:
    """Every other subject has a resection before the last session."""
    subject = SimulatedSubject(np.random.default_rng(seed), 900, 600 if seed % 2 else None)
    return [replace(subject.simulate_session(day), tissue_labels=None) for day in (0, 450, 900)]


def list_series(data: Path, cases: Sequence[Path], seeds: Sequence[int]) -> Iterator[tuple[str, Loader]]:
    """Each series' name and loader. `data` holds the real scans, and `cases` hold t*_{flair,brain,tumor}.nii.gz."""
    weeks = sorted((data / "followup").iterdir())
    for segmenter in ("hdglio", "deepbratumia"):
        names = {"flair": "flair", "brain_mask": "brain", "tumor_mask": f"seg_{segmenter}"}
        files = [{column: week / f"{name}.nii.gz" for column, name in names.items()} for week in weeks]
        yield segmenter, partial(read_raw_series, files)
    yield "registered", lambda: [read_stripped_session(week / "registered") for week in weeks]
    for subject in sorted((data / "longitudinal").iterdir()):
        for contrast, suffix in (("FLAIR", ""), ("T1W", "-t1")):
            if paths := sorted(subject.glob(f"*_{contrast}.nii.gz")):
                yield subject.name + suffix, partial(read_raw_series, [{"flair": path} for path in paths])
    for directory in sorted((data / "glioma").iterdir()):
        for contrast, suffix in (("flair", ""), ("t1", "-t1"), ("t1ce", "-t1ce"), ("t2", "-t2")):
            if (directory / f"{contrast}.nii.gz").exists():
                yield directory.name + suffix, partial(build_deformed_pair, directory, contrast)
    for case in cases:
        prefixes = [str(path).removesuffix("flair.nii.gz") for path in sorted(case.glob("t?_flair.nii.gz"))]
        columns = ("flair", "brain_mask", "tumor_mask")
        files = [{c: Path(f"{prefix}{c.removesuffix('_mask')}.nii.gz") for c in columns} for prefix in prefixes]
        yield case.name, partial(read_raw_series, files)
    for seed in seeds:
        yield f"seed{seed}", partial(simulate_subject, seed)


def load_series(load: Loader, cache_path: Path | None) -> list[Session]:
    """The sessions without their issues, cropped to the head."""
    if cache_path and cache_path.exists():
        return pickle.loads(cache_path.read_bytes())  # type: ignore[no-any-return]
    sessions = [_crop_session(replace(session, issues=())) for session in load()]
    if cache_path:
        cache_path.write_bytes(pickle.dumps(sessions))
    return sessions


def _crop_session(session: Session) -> Session:
    assert session.brain_mask
    box = find_bounding_box(session.brain_mask.data, int(_MARGIN_MM / session.image.grid.spacing.min()))
    return map_volumes(session, lambda volume: volume.crop(box))
