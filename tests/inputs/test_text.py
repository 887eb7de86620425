import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guestinit.inputs import text
from guestinit.inputs.text import InputError
from guestinit.runtime.terminal import printable

KEY = "guestinit:volumes"
SAMPLE = '[\n{"name": "données"}\n]\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_any_way_of_saving_gives_the_same_text(encoding, newline):
    assert text.decode(SAMPLE.replace("\n", newline).encode(encoding)) == SAMPLE


def test_a_legacy_encoding_is_not_guessed():
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        text.decode(SAMPLE.encode("cp1252"))


@pytest.mark.parametrize("blank", ["", " ", "\r\n", "\ufeff"])
def test_a_blank_empties_an_owner_key_but_is_a_failed_answer_from_the_platform(blank):
    assert text.load_objects(KEY, blank) == ()
    with pytest.raises(InputError, match=r"sdc:volumes: .*blank"):
        text.load_objects("sdc:volumes", blank)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("<html>502</html>", "did not expect"),
        ('[{"name": "da', "ends too soon"),
        ("[{'name': 'a'}]", "straight double quotes"),
        ("[{\u201cname\u201d: 1}]", "straight double quotes"),
        ('[{"name": "a"},]', "remove the comma"),
        ('[{"name": "a",}]', "remove the comma"),
        ('{"name": "a"}\n{"name": "b"}', "one array"),
        ("// mine\n[]", "no comments"),
        ("null", "expected a JSON array"),
        ('"[]"', "expected a JSON array"),
    ],
)
def test_a_malformed_value_names_the_key_and_the_cause(value, cause):
    with pytest.raises(InputError, match=f"^{KEY}: .*{cause}"):
        text.load_objects(KEY, value)


def test_each_limit_is_exact():
    def nested(depth):
        return '{"a":' * depth + "0" + "}" * depth

    def padded(size):
        return '{"a":"' + "é" * ((size - 8) // 2) + '"}' + " " * (size % 2)

    def listed(count):
        return json.dumps([{}] * count)

    for make, most, limit in (
        (nested, 32, "32"),
        (padded, 1 << 20, "1 MiB"),
        (listed, 1024, "1,024"),
    ):
        assert text.load_objects(KEY, make(most))
        with pytest.raises(InputError, match=f"limit of {limit}"):
            text.load_objects(KEY, make(most + 1))


def test_brackets_inside_strings_are_not_nesting():
    (entry,) = text.load_objects(KEY, json.dumps({"a": '\\"' + "[" * 99, "b": "\\", "c": "{" * 99}))
    assert entry.fields["c"] == "{" * 99


CAPPED = """
import resource, sys
from pathlib import Path
from guestinit.errors import GuestinitError
from guestinit.inputs import settings, text
path = Path(sys.argv[1])
size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (32 << 20),) * 2)
try:
    settings.load(path) if path.suffix == ".toml" else text.load_objects("key", text.read(path))
except GuestinitError as error:
    print(error)
"""
PAST_A_LIMIT = {
    "huge.json": ("", "1 MiB"),
    "deep.json": ("[" * 1_000_000, "32"),
    "escapes.json": ('["' + '\\"' * 500_000 + '",' + "[" * 40 + "]" * 41, "32"),
    "many.json": ("[" + "{}," * 340_000 + "{}]", "1,024"),
    "scalars.json": ("[" + "1," * 500_000 + "1]", "1,024"),
    "huge.toml": ("", "1 MiB"),
    "deep.toml": ("a = " + "[" * 1_000_000, "32"),
    "dotted.toml": ("a." * 500_000 + "a = 1", "32"),
    "quoted.toml": ("[" + '"a".' * 250_000 + "a]", "32"),
    "digits.toml": ("a = " + "9" * 1_000_000, "10,000"),
    "many.toml": ("[[volume]]\n" * 90_000, "1,024"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_within_32_mib(tmp_path, name):
    content, limit = PAST_A_LIMIT[name]
    with (tmp_path / name).open("w") as file:
        file.write(content)
        file.truncate(len(content) or 1 << 32)
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert f"limit of {limit}" in result.stdout


def test_terminal_escapes_are_spelt_out():
    assert printable("é\x1b[2J\n\x9b\u202e\ud800") == r"é\x1b[2J\n\x9b\u202e\ud800"


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40) | st.text('[]{}",:\\ 1a\x1b', max_size=40).map(str.encode))
def test_any_bytes_give_entries_or_a_printable_error(raw):
    try:
        entries = text.load_objects(KEY, text.decode(raw))
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert all(entry.subject.startswith(KEY) for entry in entries)
