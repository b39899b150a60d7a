"""Lists and flag files, as people type and save them."""

import re

import pytest

from posjax.cli.flags import Flags
from posjax.errors import InputError

MINUS = "\N{MINUS SIGN}"
KINDS = {
    "values": tuple[float, ...],
    "seeds": tuple[int, ...],
    "tasks": tuple[str, ...],
    "rate": float,
    "n": int,
    "fast": bool,
}


def parsed(*arguments):
    flags = Flags("")
    for name, kind in KINDS.items():
        flags.add(name, kind, "")
    flags.parse(arguments)
    return {name: flags[name] for name in KINDS if flags[name] is not None}


@pytest.mark.parametrize("name", ["values", "seeds"])
@pytest.mark.parametrize(
    "text",
    [
        *(f"3,{MINUS}1,2", "3,\N{EN DASH}1,2", "3,-1,2,", " 3, -1 ,\N{NO-BREAK SPACE}2, "),
        *("[3, -1, 2]", "(3, -1, 2,)", "{3,-1,2}", "3 -1 2", "[ 3  -1\t2 ]", "3; -1; 2;"),
    ],
)
def test_a_list_of_numbers_may_be_typed_loosely(name, text):
    assert parsed(f"--{name}={text}") == {name: (3, -1, 2)}


def test_so_may_names_and_single_numbers():
    assert parsed("--tasks=['sort', 'my tasks:f',]") == {"tasks": ("sort", "my tasks:f")}
    assert parsed(f"--rate=1e{MINUS}3", f"--n={MINUS}2") == {"rate": 1e-3, "n": -2}
    assert parsed("--values=[ ]") == {"values": ()}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--values=1,x,3", "--values=1,x,3: cannot read item 2, 'x'; must be numbers"),
        ("--values=1,,3", "item 2, ''"),
        ("--values=1,5 2,5", "item 2, '5 2'"),
        ("--values=1,5;2,5", "item 2, '5;2'"),
        ("--values=1 - 2", "item 2, '-'"),
        ("--values=10³,2", "item 1, '10³'"),
        ("--values=1\N{NARROW NO-BREAK SPACE}000", "cannot read item 1"),
        ("--values=[[1,2],[3,4]]", "item 1, '[1'"),
        ("--seeds=0,1.5", "item 2, '1.5'; must be whole numbers"),
        ("--tasks=sort,,cummin", "item 2, ''"),
        ("--fast=perhaps", "--fast=perhaps: must be true or false"),
    ],
)
def test_a_bad_item_is_named(argument, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parsed(argument)


def test_a_flagfile_may_have_a_bom_comments_and_other_flagfiles(tmp_path):
    outer, inner = tmp_path / "outer.txt", tmp_path / "inner.txt"
    outer.write_text(f"--n=3\r\n\r\n  # why\r\n--flagfile={inner}\r\n--rate=1", "utf-8-sig")
    inner.write_text("// how\n--tasks=é\n--nofast\n", "utf-8-sig")
    expected = {"n": 3, "tasks": ("é",), "fast": False, "rate": 2}
    assert parsed("--n=1", "--flagfile", str(outer), "--rate=2") == expected
    inner.write_text(f"--flagfile={outer}")
    with pytest.warns(UserWarning, match="includes itself"):
        assert parsed(f"--flagfile={outer}") == {"n": 3, "rate": 1}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_flagfile_in_another_encoding_is_refused(encoding, tmp_path, refusal):
    path = tmp_path / "flags.txt"
    assert "cannot be read (No such file" in refusal("run", f"--flagfile={path}")
    path.write_text("--task=sort\n" + "# é\n" * (encoding == "cp1252"), encoding)
    assert "must be saved as UTF-8, not as UTF-16" in refusal("run", f"--flagfile={path}")
