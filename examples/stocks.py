"""Two stocks: what a fast decay finds, and how far to trust it. See docs/examples/stocks.md.

python examples/stocks.py [PRICES.csv [FIRST SECOND]]

The file has a row for each day and ticker, with the columns date, Name and close.
"""

import sys

import numpy as np
import polars as pl

import upweight as uw


def simulate_prices() -> pl.DataFrame:
    """Five years of two stocks that barely move together, until the last one."""
    rng, days = np.random.default_rng(0), np.arange(1260)
    first, noise = rng.normal(0.0004, 0.012, (2, len(days)))
    second = np.where(days < 1000, 0.2, 0.9) * first + noise
    dates = np.busday_offset("2020-01-01", days)
    return pl.concat(
        pl.DataFrame({"date": dates, "Name": name, "close": 70 * np.cumprod(1 + returns)})
        for name, returns in (("ACME", first), ("BOLT", second))
    )


long = uw.read(sys.argv[1]) if len(sys.argv) > 1 else simulate_prices()
first, second = sys.argv[2:4] or long["Name"].unique().sort()[:2]
prices = long.pivot("Name", index="date", values="close").select("date", first, second).drop_nulls()

print(f"The price of {second} on the price of {first}:")
fast = uw.Exponential(base=0.8, per="1d")
workflows = {
    name: uw.Workflow(time="date", target=second, decay=decay)
    for name, decay in {"0.8 a day": fast, "all history": None}.items()
}
for name, workflow in workflows.items():
    fit = workflow.fit(prices)
    slope, summary = fit.coefficients().row(1, named=True), fit.summary()
    print(
        f"  {name}: slope {slope['estimate']:.4f} ({slope['lower']:.2f} to {slope['upper']:.2f}), "
        f"weighted R-squared {summary['r_squared']:.4f}, "
        f"from {summary['effective_sample_size']:,.1f} effective rows of {prices.height:,}"
    )

print("\nWalking forward, beside yesterday's price:")
for model, rmse in (
    uw.backtest(workflows["0.8 a day"], prices).scores().select("model", "rmse").rows()
):
    print(f"  {model}: RMSE {rmse:.3f}")

print("\nThe same question, asked of returns, with the memory learned:")
print(uw.slopes(prices, time="date", x=first, y=second, prices=True))

print("\nA portfolio of the two:")
print(uw.covariance(prices, time="date", prices=True).portfolio({first: 0.6, second: 0.4}))
