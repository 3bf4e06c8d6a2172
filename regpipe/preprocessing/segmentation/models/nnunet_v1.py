"""Reading the pickle beside an nnU-Net v1 checkpoint, such as HD-GLIO's, without letting it run code."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from regpipe.errors import InputError


def sanitize_model_info(path: Path) -> bytes:
    """A pickle of the trainer's name, arguments and plans in `path`, rebuilt from plain data and numeric arrays."""
    try:
        with path.open("rb") as file:
            info = _DataUnpickler(file).load()
        trainer, plans = info["name"], info["plans"]
        preprocessor = plans.get("preprocessor_name") or "GenericPreprocessor"
        # nnU-Net calls whatever has these names in its modules.
        if not re.fullmatch(r"nnUNetTrainer\w*", trainer) or not re.fullmatch(r"\w*Preprocessor\w*", preprocessor):
            raise ValueError(f"{trainer!r} is not a trainer, or {preprocessor!r} not a preprocessor")
        arguments = (None, *info["init"][1:])  # the first is the path of a pickle, which some trainers load
        return pickle.dumps({"name": trainer, "init": arguments, "plans": plans}, protocol=4)
    except (pickle.PickleError, AttributeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged, or could run code when loaded ({error})") from None


class _Dtype:
    """Stands in for `np.dtype`, whose pickled state can turn numbers into pointers."""

    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `np.ndarray`, and is pickled as one."""

    def __init__(self, *arguments: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, buffer = state
        self.values = _decode_buffer(buffer, dtype).reshape(shape, order="F" if is_fortran else "C")

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.values.tolist(), self.values.dtype.str)


def _decode_buffer(buffer: bytes, dtype: _Dtype) -> np.ndarray:
    return np.frombuffer(buffer, dtype.dtype)  # which rejects Python objects


def _build_array(buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", buffer))
    return array


_ALLOWED_GLOBALS = {
    "builtins.set": set,
    "collections.OrderedDict": dict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: _decode_buffer(buffer, dtype).item(),
    "numpy.core.numeric._frombuffer": _build_array,
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := f"{module.replace('numpy._core', 'numpy.core')}.{name}") not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it imports {module}.{name}")
        return _ALLOWED_GLOBALS[key]
