import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_condnets.tuning.results import advice, differences, paired_difference, verdict


def table(random, folds, seeds, noise=0.002, **gains):
    """Scores in which the domain and the seed matter far more than the arm."""
    shared = random.uniform(0.5, 0.8, (folds, 1)) + random.normal(0, 0.05, (folds, seeds))
    return {arm: shared + gain + noise * random.normal(size=shared.shape) for arm, gain in gains.items()}


def judged(scores, **controls):
    return verdict(scores, differences(scores, controls))


@given(st.integers(2, 8), st.integers(0, 999))
def test_fixed_test_data_gives_the_paired_t_interval(seeds, seed):
    scores = table(np.random.default_rng(seed), 1, seeds, plain=0, nsl=0.01)
    expected = stats.ttest_rel(scores["nsl"][0], scores["plain"][0]).confidence_interval()
    assert paired_difference(scores, "nsl", "plain").interval == pytest.approx(expected)


@given(st.integers(2, 8), st.integers(0, 999))
def test_two_held_out_domains_give_welchs_interval(seeds, seed):
    scores = table(np.random.default_rng(seed), 2, seeds, noise=np.array([[0.01], [0.03]]), plain=0, nsl=0.01)
    first, second = scores["nsl"] - scores["plain"]
    expected = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert paired_difference(scores, "nsl", "plain").interval == pytest.approx(expected)


@pytest.mark.parametrize(("folds", "seeds"), [(1, 3), (3, 2), (4, 3)])
def test_equal_arms_seldom_give_a_winner(folds, seeds):
    random, arms = np.random.default_rng(0), dict.fromkeys(["plain", "nsl", "cbn", "gn", "cgn", "both"], 0)
    noise = np.geomspace(0.005, 0.02, folds)[:, None]
    winners = [judged(table(random, folds, seeds, noise, **arms), cgn="gn")[0] for _ in range(400)]
    assert np.mean([winner is not None for winner in winners]) < 0.05


def test_pairing_finds_a_gain_smaller_than_the_spread_of_the_seeds():
    winner, text = judged(table(np.random.default_rng(0), 3, 3, plain=0, nsl=0.01, cbn=-0.02))
    assert winner == "nsl"
    assert "ahead on 3 of the 3" in text
    assert "Worse than plain: cbn" in text


def test_a_gain_that_group_norm_has_too_is_not_credited_to_conditioning():
    scores = table(np.random.default_rng(0), 3, 3, plain=0, gn=0.03, cgn=0.031)
    assert "gn alone may explain the gain" in judged(scores, cgn="gn")[1]
    scores["cgn"] += 0.03
    assert judged(scores, cgn="gn")[0] == "cgn"
    assert "may explain" not in judged(scores, cgn="gn")[1]


def test_the_baseline_wins_if_all_else_is_worse():
    assert judged(table(np.random.default_rng(0), 2, 3, plain=0, nsl=-0.05))[0] == "plain"


@pytest.mark.parametrize(("seeds", "noise"), [(1, 0.01), (2, 0)])
def test_nothing_wins_without_a_measure_of_the_noise(seeds, noise):
    winner, text = judged(table(np.random.default_rng(0), 3, seeds, noise, plain=0, nsl=0.1))
    assert winner is None
    assert "within noise" in text


def test_an_interval_that_spans_most_of_the_scale_is_put_into_words():
    scores = {"plain": np.array([[0.5, 0.6]]), "nsl": np.array([[0.55, 0.5]])}
    (found,) = differences(scores, {})
    assert found.interval[0] < -0.9
    assert "(too few runs to tell)" in judged(scores)[1]
    assert found.bounds == "too few runs to tell"
    (clear,) = differences({"plain": np.array([[0.1, 0.1]]), "nsl": np.array([[0.7, 0.74]])}, {})
    assert clear.bounds == f"at least +{100 * clear.interval[0]:.1f}"


@pytest.mark.parametrize(
    ("gn", "cgn", "arm"), [(0, 0, "plain"), (-0.05, -0.05, "plain"), (0.03, 0.031, "gn"), (0.03, 0.06, "cgn")]
)
def test_the_simplest_arm_that_has_the_gain_is_recommended(gn, cgn, arm):
    scores = table(np.random.default_rng(0), 3, 3, plain=0, gn=gn, cgn=cgn)
    assert advice("plain", judged(scores, cgn="gn")[0], differences(scores, {"cgn": "gn"}), 3)[0] == arm
