"""What all commands have in common."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import typer

from sensorloop import Writer
from sensorloop.rec.keys import create_key, load_key
from sensorloop_cli.main import app
from tests.processes import run

ROOT = Path(__file__).parents[2]


def walk(command, words=()):
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*words, name))


COMMANDS = dict(walk(typer.main.get_command(app)))


def options_of(command):
    return {name for each in command.params for name in (*each.opts, *each.secondary_opts)}


def test_each_option_is_explained_and_each_command_listed():
    unexplained = [
        (*words, each.name)
        for words, command in COMMANDS.items()
        for each in command.params
        if each.opts[0].startswith("-") and not (each.help or each.hidden)
    ]
    assert unexplained == []
    listed = set(re.findall(r"`([a-z]+)", (ROOT / "docs" / "services.md").read_text()))
    assert {words[0] for words in COMMANDS if words} - listed == set()


def test_the_same_thing_has_the_same_options():
    lacking = defaultdict(set)
    for words, command in COMMANDS.items():
        options = options_of(command)
        if options & {"--out", "--output"}:
            lacking[words] |= {"--output", "-o", "--force"} - options
        # The replay service has its own key, and `verify` needs none.
        reads = any(each.metavar == "REC" for each in command.params)
        if reads and words not in [("play",), ("verify",)]:
            lacking[words] |= {"--key-file", "--address"} - options
        # Commands on the bus take patterns as arguments.
        if (
            reads
            and any(each.opts == ["patterns"] for each in command.params)
            and words != ("play",)
        ):
            lacking[words] |= {"--channel"} - options
    assert {words: options for words, options in lacking.items() if options} == {}


def test_the_commands_in_the_docs_have_their_options():
    unknown = []
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for line in re.findall(r"(?:^|`)sensorloop ([a-z][^`#|&\n]*)", page.read_text(), re.M):
            words = tuple(line.split())
            if command := COMMANDS.get(words[:2]) or COMMANDS.get(words[:1]):
                used = set(re.findall(r"(?<![\w-])--[a-z-]+", line)) - {"--help"}
                unknown += [(page.name, words[0], name) for name in used - options_of(command)]
    assert unknown == []


def test_a_key_file_opens_a_recording(tmp_path):
    create_key(key := tmp_path / "key")
    with Writer(tmp_path / "a.rec", key=load_key(key)) as out:
        out.channel("state", encoding="json").send(b'{"speed": 12.5}', time_ns=1)
    result = run("export", tmp_path / "a.rec", "-o", tmp_path / "a.csv", "--key-file", key)
    assert result.returncode == 0, result.stderr
    assert "12.5" in (tmp_path / "a.csv").read_text()


@pytest.mark.parametrize(
    "words", [["play", "x", "--rename", "imu"], ["bridge", "sumo", "--rate", "fast"]]
)
def test_a_malformed_option_is_wrong_usage(words):
    assert run(*words, "--address", "127.0.0.1:1").returncode == 2
