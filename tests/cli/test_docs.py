"""What the documentation shows, the real commands and loaders accept."""

import json
import re
import shlex
from pathlib import Path

import click
import pytest

from guestinit.addresses import listing
from guestinit.cli import root
from guestinit.inputs import options, settings, volumes
from guestinit.inputs.text import load_objects
from guestinit.model import LOCAL, OWNER_KEY
from tests.cli.schemas import validate

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
INVOCATION = re.compile(r"(?:^|[|;&(] *)(?:[$#] )?(?:sudo +)?(?:\w+=\S+ +)*guestinit +([^|;&>)#]+)")
SAMPLES = {"ADDRESS": "192.0.2.1", "SECONDS": "5", "S": "5", "COUNT": "5"}
SAMPLES |= {"OLD": "192.0.2.1", "NEW": "192.0.2.2"}
SAMPLES["$uuid"] = "5f0c6f0e-8d3a-4c55-9d0b-0c2f6a1e7b44"


def blocks(*languages):
    return [
        pytest.param(body, id=f"{page.name}:{number}")
        for page in PAGES
        for number, (language, body) in enumerate(BLOCK.findall(page.read_text()))
        if language in languages
    ]


def invocations():
    """Each with whether it is whole: prose may name a command without its arguments."""
    for page in PAGES:
        text = page.read_text()
        exported = dict(re.findall(r"export (GUESTINIT_\w+)=(\S+)", text))
        spans = re.findall(r"`([^`]+)`", BLOCK.sub("", text))
        lines = [(" ".join(span.split()), False) for span in spans]
        for language, body in BLOCK.findall(text):
            for line in body.replace("\\\n", " ").splitlines():
                if language in ("sh", "bash", "shell") or line.startswith("$ "):
                    lines.append((line.strip(), True))
        for line, whole in lines:
            for words in INVOCATION.findall(line):
                yield pytest.param(words, whole, exported, id=f"{page.name}:{words.strip()}")


def contexts(ctx):
    yield ctx
    for name in ctx.command.list_commands(ctx) if isinstance(ctx.command, click.Group) else ():
        yield from contexts(click.Context(ctx.command.get_command(ctx, name), ctx, name))


def parse(line, whole=True):
    """Parses as far as the last subcommand, and runs nothing."""
    words = [SAMPLES.get(word, word) for word in shlex.split(re.sub(r"[\[\]]|\.\.\.", "", line))]
    command, ctx, name = root, None, "guestinit"
    try:
        while isinstance(command, click.Group):
            if not words and not whole:
                return
            ctx = click.Context(command, ctx, name, **command.context_settings)
            rest = command.make_parser(ctx).parse_args(list(words))[1]
            command.parse_args(ctx, words)
            name, command, words = command.resolve_command(ctx, rest)
        command.make_context(name, words, ctx)
    except click.exceptions.Exit as stop:
        assert stop.exit_code == 0
    except click.MissingParameter:
        if whole:
            raise


@pytest.mark.parametrize(("line", "whole", "exported"), list(invocations()))
def test_commands_in_the_docs_parse(line, whole, exported, monkeypatch):
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    parse(line, whole)


@pytest.mark.parametrize("line", ["stauts", "status --jsno", "pin data", "pin data nowhere"])
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(click.UsageError):
        parse(line)


def test_every_help_has_an_example_that_parses(monkeypatch):
    for ctx in contexts(click.Context(root, info_name="guestinit")):
        examples = ctx.get_help().partition("Example")[2].replace("\\\n", " ").splitlines()
        lines = [words for line in examples for words in INVOCATION.findall(line.strip())]
        assert lines, f"{ctx.command_path} --help has no example"
        with monkeypatch.context() as shell:
            for name, value in re.findall(r"export (\w+)=(\S+)", ctx.get_help()):
                shell.setenv(name, value)
            for line in lines:
                parse(line)


def assert_valid_volumes(origin, entries):
    """An entry may change only some fields of a volume that the platform lists."""
    whole = [
        {"name": entry.fields["name"], "nfsvolume": "a:/b", "mountpoint": f"/platform{number}"}
        for number, entry in enumerate(entries)
    ]
    platform = load_objects("sdc:volumes", json.dumps(whole))
    assert volumes.merge([("sdc:volumes", platform), (origin, entries)], {}).problems == ()


@pytest.mark.parametrize("block", blocks("toml"))
def test_configuration_in_the_docs_loads(block, tmp_path):
    (tmp_path / "config.toml").write_text(block)
    config = settings.load(tmp_path / "config.toml")
    assert_valid_volumes(LOCAL, config.volumes)
    assert listing.read("[]", config.addresses).problems == ()


@pytest.mark.parametrize("block", blocks("json"))
def test_json_in_the_docs_is_what_guestinit_reads_or_writes(block):
    value = json.loads(block)
    first = value[0] if isinstance(value, list) else value
    if "name" in first and "state" not in first:
        validate("volumes", value)
        assert_valid_volumes(OWNER_KEY, load_objects(OWNER_KEY, block))
    elif "address" in first and "state" not in first:
        validate("addresses", value)
        assert listing.read(block, ()).problems == ()
    for field, schema in (("brand", "status"), ("actions", "plan"), ("checks", "doctor")):
        if field in first:
            validate(schema, value)


def test_every_command_and_setting_is_documented():
    commands = (TOP / "docs/commands.md").read_text()
    assert [n for n in root.list_commands(None) if f"`guestinit {n}" not in commands] == []
    configuration = (TOP / "docs/configuration.md").read_text()
    assert [name for name in settings.SETTINGS if f"`{name}`" not in configuration] == []


def test_the_listed_mount_options_are_known():
    page = (TOP / "docs/configuration.md").read_text()
    section = page.split("### Mount options")[1].split("###")[0]
    for name in set(re.findall(r"`(\w+)`", section)) - {"no"}:
        try:
            options.parse(name, trusted=False)
        except options.InputError as error:
            assert re.search("is one of|is a number", str(error))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, TOP / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.is_file(), link
        assert not anchor or anchor in anchors(target), link
