import subprocess
import sys

import phantom

PRINT_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"


def list_imported_modules(*arguments):
    command = [sys.executable, "-c", f"{PRINT_MODULES}; from regpipe.cli.main import main; main()", *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_help_imports_no_numerical_library():
    modules = list_imported_modules("register", "--help")
    assert "typer" in modules
    assert not modules & {"numpy", "nibabel", "msgspec"}


def test_register_imports_only_what_a_prepared_series_needs(tmp_path):
    arguments = [
        "register",
        *phantom.save_scans(phantom.simulate_series(2), tmp_path),
        "--device",
        "cpu",
        "--out",
        tmp_path / "out",
    ]
    modules = list_imported_modules(*arguments)
    assert "jinja2" in modules
    assert not modules & {"pandas", "msgspec", "torch", "matplotlib", "nilearn", "SimpleITK", "pydicom"}

    modules = list_imported_modules(*arguments, "--no-report")  # the first run compiled the kernels, which loads scipy
    assert "numba" in modules
    assert not modules & {"scipy.linalg", "scipy.ndimage", "jinja2"}


def test_pydicom_is_importable_after_nibabel_loaded_without_it():
    code = """
from regpipe.cli.startup import hide_pydicom
with hide_pydicom():
    import nibabel
import pydicom
with hide_pydicom():
    pass
import sys
print(nibabel.nifti1.have_dicom, sys.modules["pydicom"].dcmread.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "dcmread"]
