import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.cli import main

MATCHUP = uw.steps.Matchup("home", "away")


def make_matches(player_count=40, row_count=2000, seed=0):
    rng = np.random.default_rng(seed)
    strength, home = rng.normal(size=player_count), rng.integers(0, player_count, row_count)
    away = (home + rng.integers(1, player_count, row_count)) % player_count
    margin = 0.3 + strength[home] - strength[away] + rng.normal(size=row_count)
    columns = {"t": np.arange(row_count) // 10, "home": home, "away": away, "y": margin}
    return pl.DataFrame(columns), strength


def test_matchup_with_explicit_decay_equals_least_squares_on_signed_indicators():
    frame, _ = make_matches()
    signed = np.eye(40)[frame["home"]] - np.eye(40)[frame["away"]]
    design = np.column_stack([np.ones(len(frame)), signed[:, 1:]])
    expected = np.linalg.lstsq(design, frame["y"])[0]

    fit = uw.Workflow("t", "y", steps=MATCHUP, decay=None).fit(frame)

    actual = dict(fit.coefficients().select("term", "estimate").iter_rows())
    terms = ["(Intercept)", *(f"home_{player}" for player in range(1, 40))]
    assert_allclose([actual[term] for term in terms], expected, atol=1e-8)
    assert_allclose(fit.predict(frame)["prediction"], design @ expected, atol=1e-8)


def test_matchup_rejects_participant_who_plays_itself():
    frame, _ = make_matches()
    frame[[25, 70], "away"] = frame["home"][[25, 70]]
    with pytest.raises(uw.DataError, match=r"(?s)plays itself.*2 rows, the first at t=2, home="):
        uw.Workflow("t", "y", steps=MATCHUP).fit(frame)


def test_matchup_rejects_unsuitable_columns():
    frame, _ = make_matches()
    with pytest.raises(uw.ParameterError, match="two different columns"):
        uw.steps.Matchup("home", "home")
    with pytest.raises(uw.ColumnError, match="needs names or integers"):
        uw.Workflow("t", "y", steps=MATCHUP).fit(frame.with_columns(pl.col("home") / 7))


@pytest.mark.parametrize("player_count", [8, 100])
def test_matchup_learns_one_shrunk_rating_per_participant(player_count, tmp_path):
    frame, strength = make_matches(player_count)
    uw.Workflow("t", "y", steps=MATCHUP, features=[]).fit(frame).save(tmp_path / "ratings.fit")

    terms = uw.load(tmp_path / "ratings.fit").coefficients().select("term", "estimate")

    actual = dict(terms.iter_rows())
    ratings = np.array([actual[f"home_{player}"] for player in range(player_count)])
    assert len(actual) == 1 + player_count
    assert np.std(ratings - strength) < 0.22
    assert_allclose(actual["(Intercept)"], 0.3, atol=0.1)


def test_matchup_is_antisymmetric_in_its_columns():
    frame, _ = make_matches()
    swapped = frame.with_columns(home="away", away="home", y=-pl.col("y"))
    expected, actual = (
        uw.backtest(uw.Workflow("t", "y", steps=MATCHUP), rows).predictions["prediction"]
        for rows in (frame, swapped)
    )
    assert_allclose(-actual, expected, atol=1e-8)


@pytest.mark.parametrize("use_file", [False, True])
def test_matchup_on_command_line_equals_library(use_file, tmp_path):
    frame, _ = make_matches()
    frame.write_csv(data := tmp_path / "matches.csv")
    (workflow_file := tmp_path / "workflow.toml").write_text(
        '[[steps]]\nstep = "Matchup"\na = "home"\nb = "away"\n'
    )
    flags = ["--workflow", str(workflow_file)] if use_file else ["--matchup", "home", "away"]

    status = main(
        [
            "fit",
            str(data),
            "--time",
            "t",
            "--target",
            "y",
            *flags,
            "--save",
            str(tmp_path / "m.fit"),
        ]
    )

    assert not status
    expected = uw.Workflow("t", "y", steps=MATCHUP).fit(frame).coefficients()
    assert_allclose(uw.load(tmp_path / "m.fit").coefficients()["estimate"], expected["estimate"])
