"""Runs a tool that is a Python package as a subprocess: `python worker.py TOOL ARGUMENT...`.

A subprocess obeys ITK's thread variable, and can neither crash nor deadlock its caller.
It may run in another environment, so this file imports nothing from regpipe.
"""

import json
import sys
from collections.abc import Callable


def run_ants(*arguments: str) -> None:
    """Takes the arguments of antsRegistration."""
    from ants import registration

    registration(list(arguments), None)


def run_greedy(*arguments: str) -> None:
    from picsl_greedy import GreedyFloat3D

    GreedyFloat3D().execute(" ".join(arguments))


def run_elastix(input_path: str, output_path: str) -> None:
    """Register the 4D `images` of an .npz file groupwise, and save the B-spline parameters in another."""
    import itk
    import numpy as np

    itk.support.helpers._HAVE_TORCH = False  # or ITK imports torch, only to check whether an argument is a tensor
    inputs = np.load(input_path)
    images, mask = (itk.image_from_array(inputs[name], is_vector=False) for name in ("images", "mask"))
    for image in (images, mask):
        image.SetSpacing([float(inputs["spacing"])] * 3 + [1])
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(json.loads(str(inputs["parameters"])))
    method = itk.ElastixRegistrationMethod.New(images, images, fixed_mask=mask, parameter_object=parameters)
    method.SetLogToConsole(True)
    try:
        method.Update()
    except RuntimeError as error:  # the caller shows the last lines, which must be the log's and not a traceback's
        sys.exit(str(error))
    transform = method.GetTransformParameterObject().GetParameterMap(0)
    names = ("GridOrigin", "GridSpacing", "GridSize", "TransformParameters")
    np.savez(output_path, allow_pickle=False, **{name: np.array(transform[name], float) for name in names})


if __name__ == "__main__":
    tools: dict[str, Callable[..., None]] = {"ants": run_ants, "elastix": run_elastix, "greedy": run_greedy}
    tools[sys.argv[1]](*sys.argv[2:])
