"""Runs in ANTs' environment: answers pickled (function name, arguments) requests on stdin. See ants_reference.py."""

import os
import pickle
import sys

import ants
import pandas as pd


def resample_image(image_path, reference_path, field_paths, interpolator):
    fixed, moving = ants.image_read(reference_path), ants.image_read(image_path)
    if not field_paths:
        return ants.resample_image_to_target(moving, fixed, interpolator).numpy()
    return ants.apply_transforms(fixed, moving, field_paths, interpolator).numpy()


def transform_points(points, field_paths):
    return ants.apply_transforms_to_points(3, pd.DataFrame(points, columns=list("xyz")), field_paths).to_numpy()


if __name__ == "__main__":
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # ANTs' own output must not mix with the responses
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*arguments).tolist(), responses)  # lists, as the numpy versions differ
        responses.flush()
