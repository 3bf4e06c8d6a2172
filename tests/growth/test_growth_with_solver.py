"""Growth from the solver's fields, on a textured phantom."""

import phantom
import pytest
from growth_phantom import get_ball_ml, make_expansion

import regpipe
from regpipe.growth.measure import measure_growth


def test_the_solver_separates_expansion_from_infiltration(monkeypatch):
    def compute_origins(points, push_mm):  # the phantom's own displacement expands normal tissue too
        contract = make_expansion(14 + push_mm, 14, phantom.TUMOR_CENTER[:, None])
        return contract(points.reshape(-1, 3).T).T.reshape(points.shape)

    monkeypatch.setattr(phantom, "invert_mass_effect", compute_origins)
    grid = {
        "shape": (78, 94, 68),
        "affine": phantom.build_centered_affine((78, 94, 68), phantom.OBLIQUE_AFFINE[:3, :3] * 0.75),
    }
    stages = enumerate([(0, 14), (0, 18), (3, 14)])
    scans = [phantom.simulate_scan(push_mm, radius_mm, seed=seed, **grid) for seed, (push_mm, radius_mm) in stages]
    infiltrated, expanded = measure_growth(regpipe.register(**phantom.build_inputs(scans), device="cpu"))
    assert infiltrated.expansion_ml == pytest.approx(0, abs=2.05)
    assert infiltrated.net_infiltration_ml == pytest.approx(get_ball_ml(18) - get_ball_ml(14), abs=2.3)
    # The field blurs this small tumor's sharp edge, which reads as swelling of the tissue around it.
    true_ml = get_ball_ml(17) - get_ball_ml(14)
    assert expanded.expansion_ml + expanded.swelling_ml == pytest.approx(true_ml, rel=0.12)
    assert expanded.expansion_low_ml < true_ml < expanded.expansion_high_ml < 1.3 * true_ml
    assert expanded.not_detectable[0] == "net_infiltration_ml"
