"""Holds what the package knows of the library's structs and constants to the header."""

import ctypes
import re
import struct
import subprocess
from pathlib import Path

import pytest

from syncbn_torch._native import library

INCLUDE = Path(__file__).parents[2] / "client" / "include"
HEADER = re.sub(r"/\*.*?\*/", "", (INCLUDE / "syncbn" / "syncbn.h").read_text(), flags=re.DOTALL)

# The struct module's letter for a C expression's type. An enumeration is unsigned in C.
LETTER = """_Generic((x), bool: '?', double: 'd', int: 'i', unsigned: 'i', \
    long: 'q', unsigned long: 'q', default: 'P')"""
SAME_LETTERS = str.maketrans("INQ", "iqq")


def evaluate(tmp_path, expressions):
    lines = "".join(f'printf("%.17g\\n", (double)({each}));\n' for each in expressions)
    (tmp_path / "main.c").write_text(
        f"#include <stdio.h>\n#include <syncbn/syncbn.h>\n#define LETTER(x) {LETTER}\n"
        f"int main(void) {{\n{lines}}}\n"
    )
    subprocess.run(["cc", f"-I{INCLUDE}", "main.c"], cwd=tmp_path, check=True)
    return [float(line) for line in subprocess.check_output([tmp_path / "a.out"]).split()]


def fields_of(name):
    """The paths of a struct's scalars, in order."""
    body = re.search(r"typedef struct \{([^}]*)\} " + name + ";", HEADER)[1]
    return re.findall(r"(\w+)\s*[,;]", body)


def layout_of(form):
    """The offset and the letter of each value."""
    runs = re.findall(r"(\d*)(\D)", form[1:])
    letters = "".join(letter * int(count or 1) for count, letter in runs)
    return [
        (struct.calcsize(f"{letters[:at]}0{letter}"), letter.translate(SAME_LETTERS))
        for at, letter in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("name", "packer"),
    [
        ("syncbn_sums", library.SUMS),
        ("syncbn_totals", library.TOTALS),
    ],
)
def test_a_format_is_its_struct(tmp_path, name, packer):
    questions = [
        question
        for field in fields_of(name)
        for question in (f"offsetof({name}, {field})", f"LETTER((({name} *)0)->{field})")
    ]
    size, *answers = evaluate(tmp_path, [f"sizeof({name})", *questions])
    wanted = [(offset, chr(int(letter))) for offset, letter in zip(answers[::2], answers[1::2])]
    assert (packer.size, layout_of(packer.format)) == (size, wanted)


def test_the_options_and_constants_are_the_headers(tmp_path):
    options = library.Options
    known = {
        "sizeof(syncbn_options)": ctypes.sizeof(options),
        **{
            f"offsetof(syncbn_options, {n})": getattr(options, n).offset
            for n, _ in options._fields_
        },
        "SYNCBN_ID_MAX": library.ID_SIZE,
        "SYNCBN_LAYER_MAX": library.LAYER_NAME_SIZE,
        "SYNCBN_MAX_CHANNELS": library.MAX_CHANNELS,
        **{f"SYNCBN_ERR_{name}": code for code, name in enumerate(library.CODES) if code},
    }
    assert dict(zip(known, evaluate(tmp_path, known))) == known
    assert re.findall(r"SYNCBN_ERR_(\w+)", HEADER) == library.CODES[1:]
