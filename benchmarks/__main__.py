"""Print each job's time or memory beside its peer's: `python -m benchmarks [TOPIC ...]`."""

import sys
import warnings
from importlib import import_module
from pathlib import Path

TOPICS = sorted(
    path.parent.name if path.stem == "__init__" else path.stem
    for path in Path(__file__).parent.rglob("*.py")
    if "\ndef run_comparisons(" in path.read_text(encoding="utf-8")
)


def format_amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = 1000 * value, "ms"
    return f"{float(f'{value:.3g}'):,g} {unit}"


def main(topics: list[str]) -> None:
    if unknown := set(topics) - set(TOPICS):
        sys.exit(f"No such topic: {', '.join(unknown)}. Choose from {', '.join(TOPICS)}.")
    warnings.simplefilter("ignore")
    for topic in topics or TOPICS:
        print(f"\n## {topic.capitalize()}\n")
        print("| Job | Against | upweight | Peer | Ratio | Target |\n" + "| --- " * 6 + "|")
        for row in import_module(f"benchmarks.{topic}").run_comparisons():
            ratio = f"{float(f'{row.ratio:.3g}'):,g}x"
            target = f"{row.target:.3g}x" if row.target < 1000 else f"{row.target:,.0f}x"
            cells = [
                row.job,
                row.peer,
                format_amount(row.upweight_cost, row.unit),
                format_amount(row.peer_cost, row.unit),
            ]
            cells += [ratio, target if row.ratio >= row.target else f"{target}, **missed**"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
