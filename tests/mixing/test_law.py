"""The law, and the mixture that follows from it."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import SgtError
from sgt_ray.mixing import fit
from sgt_ray.mixing.law import Law, cross_validate, rank_correlation
from sgt_ray.mixing.proposal import best_shares, trial_shares

# Two targets. The third source is of some use to both, and the fourth to neither.
WORTH = np.array([[1, 0.01], [0.02, 0.5], [0.3, 0.1], [1e-6, 1e-6]])
TRUE = Law(np.array([1.0, 2.0]), WORTH, np.array([0.2, 0.3]))
EVEN, FREE, NONE = np.full(4, 0.25), np.ones(4), np.zeros(4)
TRIED = np.array([trial_shares(number, EVEN, FREE, 0) for number in range(24)])


def by_hand(weights):
    return np.array(
        [
            [1 + (0.001 + w @ WORTH[:, 0]) ** -0.2, 2 + (0.001 + w @ WORTH[:, 1]) ** -0.3]
            for w in weights
        ]
    )


def test_it_recovers_a_law_from_noisy_trials_whatever_the_weights_add_up_to():
    random = np.random.default_rng(0)
    law = fit(TRIED * 7, by_hand(TRIED) + random.normal(0, 0.003, (24, 2)))
    others = random.dirichlet(FREE * 2, 50)
    assert law.predict(others * 100) == pytest.approx(by_hand(others), abs=0.05)
    assert (law.worth / law.worth.max(0))[2] == pytest.approx([0.3, 0.2], abs=0.05)


def test_trials_that_were_left_out_show_whether_there_is_anything_to_fit():
    real, noise = by_hand(TRIED)[:, :1], np.random.default_rng(3).normal(3, 0.1, (24, 1))
    found = [rank_correlation(cross_validate(TRIED, one)[:, 0], one[:, 0]) for one in (real, noise)]
    assert found[0] > 0.98 and found[1] < 0.3
    assert rank_correlation(fit(TRIED, noise).predict(TRIED)[:, 0], noise[:, 0]) > found[1] + 0.1


@pytest.mark.parametrize(
    ("weights", "losses", "message"),
    [
        (TRIED, np.ones(24), r"not \[24, 4\] and \[24\]"),
        (TRIED, np.ones((23, 1)), r"\[23, 1\]"),
        (TRIED, np.full((24, 1), np.nan), "finite"),
        (-TRIED, np.ones((24, 1)), "not negative"),
    ],
)
def test_bad_trials_are_named(weights, losses, message):
    with pytest.raises(SgtError, match=message):
        fit(weights, losses)


@pytest.mark.parametrize("caps", [FREE, np.array([0.2, 1, 0.3, 1]), np.array([0.3, 0.3, 0.3, 1])])
@pytest.mark.parametrize("importance", [[0.5, 0.5], [0.9, 0.1]])
def test_the_proposal_is_the_best_of_a_grid_within_the_caps_and_the_trials(caps, importance):
    grid = np.array([[*w, 50 - sum(w)] for w in product(range(51), repeat=3) if sum(w) <= 50]) / 50
    grid = grid[(grid <= np.minimum(caps, TRIED.max(0))).all(1)]
    found = best_shares(TRUE, np.array(importance), TRIED, EVEN, caps, NONE)
    assert (
        found.sum() == pytest.approx(1) and (found <= np.minimum(caps, TRIED.max(0)) + 1e-9).all()
    )
    assert (by_hand([found]) @ importance)[0] < (TRUE.predict(grid) @ importance).min() + 0.001


def test_it_stays_near_the_trials_and_drops_a_sliver():
    near = np.array([[0.4, 0.3, 0.2, 0.1], [0.3, 0.4, 0.1, 0.2], [0.3, 0.3, 0.25, 0.15]])
    found = best_shares(TRUE, np.array([1, 0]), near, EVEN, FREE, NONE)
    assert found == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=1e-3)
    caps = np.array([0.33, 0.33, 0.33, 1])
    assert best_shares(TRUE, np.array([0.5, 0.5]), TRIED, EVEN, caps, FREE * 0.02)[3] == 0.01
    slim = np.vstack([TRIED[TRIED[:, 3] > 0.01], [0.5, 0.49, 0, 0.01]])
    assert best_shares(TRUE, np.array([0.5, 0.5]), slim, EVEN, FREE, FREE * 0.02)[3] == 0


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=9), st.integers(0, 30))
def test_a_trial_keeps_to_the_caps(caps, number):
    caps = np.minimum(np.array(caps) * max(1.05 / sum(caps), 1), 1)
    shares = trial_shares(number, np.full(len(caps), 1 / len(caps)), caps, 0)
    assert (
        shares.sum() == pytest.approx(1) and (shares >= 0).all() and (shares <= caps + 1e-9).all()
    )
