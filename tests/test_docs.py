"""The manual's examples run and print what the pages show, and its reference is complete.

A `text` block directly after a `python` block is that block's output. To rewrite the outputs, run
`python run.py test tests/test_docs.py --refresh-docs`.
"""

import re
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import upweight as uw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"(?P<block>^```python\n(?P<code>.*?)^```\n)(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?)")
TABLE_FORMAT = {
    "tbl_formatting": "NOTHING",
    "tbl_hide_column_data_types": True,
    "tbl_hide_dataframe_shape": True,
    "tbl_width_chars": 120,
    "tbl_rows": 20,
    "fmt_str_lengths": 70,
    "float_precision": 3,
}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def is_same_output(actual, expected):
    """Ignore spacing, and differences in a decimal of one unit in its last digit or 0.1%."""
    actual_parts, expected_parts = DECIMAL.split(actual), DECIMAL.split(expected)
    actual_words, expected_words = (
        [text.split() for text in parts[::2]] for parts in (actual_parts, expected_parts)
    )
    return actual_words == expected_words and all(
        abs(a - b) <= max(Decimal(1).scaleb(b.as_tuple().exponent), abs(b) / 1000)
        for a, b in zip(
            map(Decimal, actual_parts[1::2]), map(Decimal, expected_parts[1::2]), strict=True
        )
    )


@pytest.mark.parametrize(
    ("actual", "is_same"),
    [
        ("5.9% lower on  30 rows, 1234.567", True),
        ("5.8% lower on 30 rows, 1234.9", True),
        ("6.0% lower on 30 rows, 1234.567", False),
        ("-5.8% lower on 30 rows, 1234.567", False),
        ("5.8% higher on 30 rows, 1234.567", False),
        ("5.8% lower on 31 rows, 1234.567", False),
        ("", False),
    ],
)
def test_output_comparison_tolerates_only_rounding(actual, is_same):
    assert is_same_output(actual, "5.8% lower on 30 rows, 1234.567") == is_same


@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=get_page_id
)
def test_examples_print_documented_output(page, tmp_path, monkeypatch, capsys, pytestconfig):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}

    def run_example(example):
        exec(compile(example["code"], page.name, "exec"), namespace)
        lines = capsys.readouterr().out.splitlines()
        output = "".join(f"{line.rstrip()}\n" for line in lines)
        if is_same_output(output, example["output"] or ""):
            return example[0]
        return example["block"] + (f"\n```text\n{output}```\n" if output else "")

    documented = page.read_text("utf-8")
    with pl.Config(**TABLE_FORMAT):
        actual = EXAMPLE.sub(run_example, documented)

    if pytestconfig.getoption("--refresh-docs"):
        page.write_text(actual, "utf-8")
    else:
        assert actual == documented, "If the new output is correct, pass --refresh-docs."


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_outside_site_resolve(name):
    """`mkdocs build --strict` checks the links under docs/."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / name).read_text("utf-8"))

    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_readme_lists_every_page_outside_reference():
    readme = PAGES[0].read_text("utf-8")
    paths = [get_page_id(page) for page in PAGES[1:] if page.parent.name != "reference"]

    assert [path for path in paths if path not in readme] == []


def test_reference_includes_every_public_name():
    reference = "".join(page.read_text("utf-8") for page in PAGES)
    identifiers = set(re.findall(r"^::: upweight\.(\S+)", reference, re.MULTILINE))

    assert set(uw.__all__) - identifiers == set()
    assert all(getattr(uw, name) for name in uw.__all__)
