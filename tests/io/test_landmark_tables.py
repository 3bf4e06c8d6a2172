import json

import numpy as np
import pytest

from regpipe.errors import InputError
from regpipe.io.landmarks import read_landmarks, write_landmarks


@pytest.mark.parametrize(
    "text",
    [
        "Landmark,X,Y,Z\n1,-120.5,33.25,4\n",
        "z;y;x;landmark\n4;33,25;-120,5;1\n",
        'Landmark, X, Y, Z\n1.0, "-120,5", 3.325e1, 4\n',
    ],
)
def test_lps_is_converted_to_ras(tmp_path, text):
    (tmp_path / "points.csv").write_text(text)
    points = read_landmarks(tmp_path / "points.csv")
    assert {name: point.tolist() for name, point in points.items()} == {"1": [120.5, -33.25, 4]}


def test_written_landmarks_are_in_lps(tmp_path):
    write_landmarks(tmp_path / "points.csv", {"tip": np.array([1.5, -2, 3])})
    assert (tmp_path / "points.csv").read_text() == "Landmark,X,Y,Z\ntip,-1.5,2.0,3.0\n"


def test_invalid_points_are_rejected_by_row(tmp_path):
    (tmp_path / "points.csv").write_text("Landmark,X,Y,Z\n1,0,0,0\n1,0,0,0\n2,nan,0,\n3,1,5,2,3\n")
    with pytest.raises(InputError) as error_info:
        read_landmarks(tmp_path / "points.csv")
    assert [line.split(", ", 1)[1].split(";")[0] for line in str(error_info.value).splitlines()] == [
        "row 3: landmark '1' is listed twice",
        "row 4: x 'nan' is not a number",
        "row 4: z is empty",
        "row 5: has more cells than the header",
    ]


def format_markups(position, **fields):
    points = [{"label": "1", "position": position}, {"label": "2", "position": [0, 0, 0], "positionStatus": "missing"}]
    line = {"type": "Line", "controlPoints": [{"label": "L-1", "position": [1, 2, 3]}]}
    return json.dumps({"markups": [line, {"type": "Fiducial", "controlPoints": points, **fields}]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mrk.json", format_markups([-120.5, 33.25, 4], coordinateSystem="LPS", coordinateUnits="mm")),
        ("a.mrk.json", "\ufeff" + format_markups([120.5, -33.25, 4], coordinateSystem="RAS")),
        ("a.mrk.json", format_markups([-120500, 33250, 4000], coordinateUnits=["um", "UCUM", "micrometer"])),
        ("a.fcsv", '# CoordinateSystem = LPS\r\n# columns = id\r\nid,-120.5,33.25,4,0,0,0,1,1,1,0,1,"a, b",\r\n'),
        ("a.fcsv", "# CoordinateSystem = 0\nid,120.5,-33.25,4,0,0,0,1,1,1,0,1,,\n"),
    ],
)
def test_slicer_points_are_converted_to_ras(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert {name: point.tolist() for name, point in read_landmarks(tmp_path / name).items()} == {
        "1": [120.5, -33.25, 4]
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_markups([1, 2, 3], coordinateSystem="IJK"), "'IJK'"),
        (format_markups([1, 2, 3], controlPoints=[]), "no point list with a placed point"),
        (format_markups([1, 2, 3], controlPoints=[{"label": "A", "position": [1, 2, 3]}] * 2), "'A' is listed twice"),
        (format_markups([1, 2, np.nan]), "not a number"),
        (format_markups([1, 2]), "not a valid 3D Slicer markups file"),
        ('{"EchoTime": 0.1}', "not a valid 3D Slicer markups file"),
    ],
)
def test_invalid_slicer_points_are_rejected(tmp_path, text, cause):
    (tmp_path / "a.mrk.json").write_text(text)
    with pytest.raises(InputError, match=rf"a\.mrk\.json.*{cause}"):
        read_landmarks(tmp_path / "a.mrk.json")


def test_default_slicer_labels_pair_across_lists(tmp_path):
    points = [{"label": label, "position": [1, 2, 3]} for label in ("F_2-1", "horn_2-1")]
    (tmp_path / "a.mrk.json").write_text(format_markups([], controlPoints=points))
    assert list(read_landmarks(tmp_path / "a.mrk.json")) == ["F-1", "horn_2-1"]
