"""The manual against the command line: its commands parse, its flags exist, and its defaults are the registry's."""

import re
import shlex
from functools import cache, reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path

import pytest
from cyclopts import CycloptsError

from truing.catalog import registry
from truing.cli.app import build_app
from truing.core.components import Check, Repair
from truing.core.wording import flag

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
METHODS = {f"docs/{one.role}s/{one.name}.md": one for one in registry() if issubclass(one, Check | Repair)}
OF_OTHER_PROGRAMS = {
    *("--constraint", "--no-deps"),  # pip
    *("--cpu", "--multi_gpu", "--num_processes", "--nnodes", "--nproc-per-node", "--rdzv-endpoint"),  # launchers
    "--kl-divergence",  # llama-perplexity
    "--max-tokens",  # Inspect
    "--wordings",  # experiments/priming.py
}
OWNERS_OF_OPTIONS = {
    "docs/diffusion-models.md": {"diffusion-model"},
    "docs/endpoints.md": {"endpoint"},
    "docs/environments.md": {"environment"},
    "docs/forgetting-classifiers.md": {"ugradsl", "salun"},
    "docs/graphs.md": {"graph"},
    "docs/steps.md": {"flexhinm", "finetune"},
}
FLAG = r"(?<![\w-])--[a-z][\w-]*"
CLOSING_SECTIONS = ["Results", "Cost", "What it cannot show", "Beside the paper"]
WITHOUT_A_PAPER = {"conversion", "tasks", "policy", "quantize", "utility"}

app = cache(build_app)
each_page = pytest.mark.parametrize("page", [page.relative_to(ROOT).as_posix() for page in PAGES])
each_method = pytest.mark.parametrize("page", METHODS)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@cache
def flags_of(*words):
    command = reduce(getitem, words, app())
    return {name for argument in command.assemble_argument_collection() for name in argument.names}


@cache
def every_flag():
    of_methods = (flags_of(method.role, method.name) for method in METHODS.values())
    return {"--help"}.union(*of_methods, *map(flags_of, ("audit", "compare", "report", "demo", "list")))


def refused_commands(text):
    """Those in code blocks, also after a prompt, a launcher or a workflow's `run:`."""
    blocks = "\n".join(re.findall(r"^```(?:sh|text|yaml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    refused = []
    for line in re.findall(r"(?:^|\$ |-m |run: )truing ([^>\n]*)", blocks.replace("\\\n", " "), re.MULTILINE):
        try:
            command, _, _ = app().parse_args(shlex.split(line, comments=True), exit_on_error=False, print_error=False)
        except CycloptsError:
            command = None
        if command is None or command.__name__ == "refuse":  # `check` and `repair` take any name, to explain it.
            refused.append(line)
    return refused


def unknown_flags(text):
    return set(re.findall(FLAG, text)) - every_flag() - OF_OTHER_PROGRAMS


def option_rows(text):
    """The flags in the first cell of each row of a table of options, with the cell under "Default"."""
    for heading, rows in re.findall(r"^(\| Option.*)\n.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for _, first, second, *_ in (re.split(r"(?<!\\)\|", row) for row in rows.splitlines()):
            yield re.findall(FLAG, first), second.strip() if "| Default " in heading else ""


def foreign_options(text, method):
    return {name for names, _ in option_rows(text) for name in names} - flags_of(method.role, method.name)


def wrong_defaults(text, owners):
    """A default that is worked out in the run, which is None, empty or "auto" in the settings, may be put in words."""
    defaults = {flag(name): field.default for owner in owners for name, field in owner.model_fields.items()}
    return [
        name
        for names, cell in option_rows(text)
        for name, stated in zip(names, [cell] if len(names) == 1 else cell.split(", "), strict=False)
        if stated and defaults.get(name) not in (None, (), "auto") and not states(stated, defaults[name])
    ]


def states(cell, default):
    if isinstance(default, bool):
        return cell.lower() == ("on" if default else "off")
    if isinstance(default, str):
        return cell.strip("`") == default
    numbers = re.findall(r"-?\d[\d.e-]*", cell.replace("\N{MINUS SIGN}", "-"))
    return tuple(map(float, numbers)) == (default if isinstance(default, tuple) else (default,))


@each_page
def test_its_commands_parse_and_its_flags_exist(page):
    assert refused_commands(text_of(page)) == []
    assert unknown_flags(text_of(page)) == set()


@each_method
def test_a_methods_options_are_its_commands_and_have_their_defaults(page):
    assert foreign_options(text_of(page), METHODS[page]) == set()
    assert wrong_defaults(text_of(page), [METHODS[page]]) == []


@pytest.mark.parametrize("page", OWNERS_OF_OPTIONS)
def test_the_other_tables_of_options_have_their_defaults(page):
    owners = [one for one in registry() if one.name in OWNERS_OF_OPTIONS[page]]
    assert owners
    assert wrong_defaults(text_of(page), owners) == []


@each_method
def test_a_methods_page_has_the_common_sections_in_order(page):
    method, headings = METHODS[page], re.findall(r"^## (.*)", text_of(page), re.MULTILINE)
    opening = ["Options", "Metrics"] if issubclass(method, Check) else ["Options"]
    closing = CLOSING_SECTIONS[1:-1] if method.name in WITHOUT_A_PAPER else CLOSING_SECTIONS
    assert (headings[: len(opening)], headings[-len(closing) :]) == (opening, closing)


@each_method
def test_a_methods_page_names_its_technique_and_shows_an_example_before_its_options(page):
    method, top = METHODS[page], text_of(page).partition("\n## Options\n")[0]
    assert re.match(rf"# `{method.name}`: \S", top)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", top, re.DOTALL | re.MULTILINE)
    commands = [
        block for (language, block), (following, _) in pairwise(blocks) if (language, following) == ("sh", "text")
    ]
    assert any(f"truing {method.role} {method.name} " in command for command in commands)


@pytest.mark.parametrize(
    "line",
    [
        "truing audit ./model --aftr int4",
        "$ truing check drft ./model",
        "torchrun -m truing check drift ./model \\\n    --epsilon 1",
        "- run: truing report gate --format pdf >> summary.md",
    ],
)
def test_a_wrong_command_is_noticed(line):
    assert len(refused_commands(f"```sh\ntruing list\n{line}\n```")) == 1


def test_a_wrong_flag_or_default_is_noticed():
    utility = registry().get(Check, "utility")
    table = "| Option | Default | Meaning |\n|---|---|---|\n| `--window N` | 5 | Not `--windw`. |\n| `--eta` | | |\n"
    assert unknown_flags(table) == {"--windw"}
    assert foreign_options(table, utility) == {"--eta"}
    assert wrong_defaults(table, [utility]) == ["--window"]
