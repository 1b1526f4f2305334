"""Football ratings from goals, and match probabilities. See docs/examples/football.md.

python examples/football.py [RESULTS.csv]

The file has a row per match, with the columns date, home, away, home_goals and away_goals.
"""

import sys

import numpy as np
import polars as pl
from scipy.stats import skellam

import upweight as uw


def simulate_matches(team_count: int = 20, week_count: int = 300) -> pl.DataFrame:
    """Simulate weekly rounds in which each team's attack and defence follow random walks."""
    rng, rounds = np.random.default_rng(0), []
    strengths = rng.normal(0, 0.2, (2, team_count))
    for week in range(week_count):
        strengths += rng.normal(0, 0.015, strengths.shape)
        (attack, defence), (home, away) = strengths, rng.permutation(team_count).reshape(2, -1)
        columns = {
            "date": np.full(len(home), np.datetime64("2020-01-04") + np.timedelta64(week, "W")),
            "home": [f"team {index}" for index in home],
            "away": [f"team {index}" for index in away],
            "home_goals": rng.poisson(np.exp(0.35 + attack[home] - defence[away])),
            "away_goals": rng.poisson(np.exp(0.1 + attack[away] - defence[home])),
        }
        rounds.append(pl.DataFrame(columns))
    return pl.concat(rounds)


def split_sides(matches: pl.DataFrame) -> pl.DataFrame:
    """Return the home sides' rows, then the away sides'."""
    return pl.concat(
        matches.select(
            "date", attack=side, defence=other, is_home=side == "home", goals=f"{side}_goals"
        )
        for side, other in (("home", "away"), ("away", "home"))
    )


def compute_probabilities(predictions: pl.DataFrame) -> pl.DataFrame:
    """Convert expected goals to outcomes. A difference of two Poisson counts is Skellam."""
    difference = skellam(*predictions["prediction"].to_numpy().reshape(2, -1))
    return pl.DataFrame(
        {"win": difference.sf(0), "draw": difference.pmf(0), "loss": difference.cdf(-1)}
    )


matches = uw.read(sys.argv[1], time="date") if len(sys.argv) > 1 else simulate_matches()
matches = matches.drop_nulls(["home_goals", "away_goals"]).sort("date")
workflow = uw.Workflow("date", "goals", family="poisson")

result = uw.backtest(workflow, split_sides(matches))
print(result)
probabilities = compute_probabilities(result.predictions).to_numpy()
tested = matches.tail(len(probabilities))
outcomes = 1 - np.sign((tested["home_goals"] - tested["away_goals"]).to_numpy()).astype(int)
log_loss = -np.log(probabilities[np.arange(len(outcomes)), outcomes]).mean()
base_log_loss = -np.log((np.bincount(outcomes) / len(outcomes))[outcomes]).mean()
print(f"\nLog loss of win, draw and loss: {log_loss:.3f}, and {base_log_loss:.3f} for base rates")

fit = workflow.fit(split_sides(matches))
last_date = pl.lit(matches["date"].max())
teams = tested["home"].unique().sort()
pairs = (
    teams.to_frame()
    .join(teams.to_frame("away"), how="cross")
    .filter(pl.col("home") != pl.col("away"))
)
pairs = pairs.with_columns(date=last_date.dt.offset_by("7d"), home_goals=None, away_goals=None)
fixtures = pairs.select("home", "away").hstack(
    compute_probabilities(fit.predict(split_sides(pairs)))
)

print("\nRatings, as the expected points from a home match against the average team:")
points = (3 * pl.col("win") + pl.col("draw")).mean().alias("points")
print(fixtures.group_by("home").agg(points).sort("points", descending=True).head(5))
print("The home side's chances next week:")
print(fixtures.head(5))
