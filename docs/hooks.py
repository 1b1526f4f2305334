"""MkDocs hooks that generate tables from the code, and render formulas without a script."""

import html
import re
from itertools import groupby

import griffe
from latex2mathml.converter import convert

from upweight.base import limits
from upweight.cli.app import create_app

PLACEHOLDER = re.compile(r"<!-- generated: (\w+) -->")
FORMULA = re.compile(r'(<(span|div) class="arithmatex">)\\[(\[](.*?)\\[)\]](?=</\2>)', re.DOTALL)


def format_limits() -> str:
    """Return a table of each limit's value and the two paragraphs of its docstring."""
    module = griffe.load(limits.__name__)
    rows = ["| Limit | At most | Reason and remedy |", "| --- | --- | --- |"]
    for name, attribute in module.attributes.items():
        subject, reason = (" ".join(p.split()) for p in attribute.docstring.value.split("\n\n"))
        rows.append(
            f"| {subject.removesuffix('.')}<br>`{name}` | {getattr(limits, name):,} | {reason} |"
        )
    return "\n".join(rows)


def format_commands() -> str:
    """Return a section per command, with the flags that its `--help` lists."""
    app, sections = create_app(), []
    for name in (name for name in app if not name.startswith("-")):
        command = app[name]
        sections += [f"## upweight {name}", command.help]
        with app.app_stack([name]):
            arguments = command.assemble_argument_collection(parse_docstring=True)
        rows = ["| Group | Flag | Meaning |", "| --- | --- | --- |"]
        visible = [argument for argument in arguments if argument.show]
        visible.sort(key=lambda argument: argument.parameter.group[0].sort_key)
        for group, members in groupby(visible, lambda argument: argument.parameter.group[0].name):
            for index, argument in enumerate(members):
                usage = " ".join([", ".join(argument.names), argument.parameter.metavar or ""])
                text = html.escape(" ".join((argument.parameter.help or "").split()))
                if choices := argument.get_choices():
                    text += f" One of: {', '.join(choices)}."
                if argument.required:
                    text += " Required."
                rows.append(f"| {'' if index else group} | `{usage.strip()}` | {text} |")
        if visible:
            sections.append("\n".join(rows))
    return "\n\n".join(sections)


GENERATORS = {"commands": format_commands, "limits": format_limits}


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each `<!-- generated: NAME -->` placeholder with its table."""
    return PLACEHOLDER.sub(lambda match: GENERATORS[match[1]](), markdown)


def on_page_content(content: str, **_: object) -> str:
    """Convert each LaTeX formula to MathML, which browsers render natively."""

    def convert_formula(match: re.Match[str]) -> str:
        display = "block" if match[2] == "div" else "inline"
        return match[1] + convert(html.unescape(match[3]), display=display)

    return FORMULA.sub(convert_formula, content)
