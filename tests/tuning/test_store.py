"""The file of winners: what it keeps, and what it makes of a file that people have handled."""

import json
import shutil
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace

import pytest

from harness import ROOT, SUITE, checkout_environment
from pallasbench.cli.execution import stored_winners
from pallasbench.errors import UsageError
from pallasbench.tuning import store

# In format 1, with made-up times. It must open, whole, in every later version.
STORED = ROOT / "tests/data/tuned-format1.json"
TEXT = STORED.read_text()
LINES = TEXT.splitlines(keepends=True)
ENTRIES = list(store.read(STORED).values())


@pytest.fixture
def path(tmp_path):
    return shutil.copy(STORED, tmp_path / "tuned.json")


def test_a_stored_file_opens_whole_and_is_written_the_same_in_any_order(tmp_path):
    assert [(e.gpu[7:11], e.task, e.median_us) for e in ENTRIES] == [
        ("A100", "L1/add", 120.5),
        ("H100", "L1/add", 70.25),
        ("H100", "L3/mlp_block", 900.0),
    ]
    assert ENTRIES[2].config == {"up": {"tile_n": 256, "split": False}, "order": "rows"}
    for entry in reversed(ENTRIES):
        store.add(tmp_path / "new/tuned.json", entry)
    assert (tmp_path / "new/tuned.json").read_text() == TEXT
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["tuned.json"]


def test_a_new_winner_changes_one_line_and_keeps_keys_from_later_versions(path):
    later = TEXT.replace('"timer"', '"watts": 1, "timer"').replace("1,\n", '1,\n "by": "x",\n', 1)
    path.write_text(later)
    store.add(path, replace(ENTRIES[1], config={"vectors": 8}))
    pairs = zip(later.splitlines(), path.read_text().splitlines(), strict=True)
    (changed,) = (new for old, new in pairs if old != new)
    assert '"vectors": 8' in changed


def test_a_link_is_followed(path, tmp_path):
    (link := tmp_path / "link.json").symlink_to(path)
    store.add(link, replace(ENTRIES[0], dtype="f32"))
    assert (link.is_symlink(), len(store.read(path))) == (True, 4)


def test_tuners_that_write_at_once_lose_nothing(path):
    script = (
        "import sys, pathlib; from pallasbench.tuning.store import Entry, add\n"
        "for n in range(25): add(pathlib.Path(sys.argv[1]), Entry(gpu=sys.argv[2], task='L1/add',"
        " impl='pallas', dtype='f16', shape={'n': n}, config={}))"
    )
    commands = [[sys.executable, "-c", script, path, f"GPU {index}"] for index in range(4)]
    for process in [subprocess.Popen(c, env=checkout_environment()) for c in commands]:
        assert process.wait() == 0
    assert len(store.read(path)) == len(ENTRIES) + 4 * 25


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), indent=4, sort_keys=True).encode(),
        "".join([*LINES[:4], *LINES[3:]]).encode(),
    ],
    ids=["bom and crlf", "utf-16", "reformatted", "a line twice"],
)
def test_another_spelling_reads_the_same(content, path):
    path.write_bytes(content)
    assert store.read(path) == store.read(STORED)


@pytest.mark.parametrize("change", [{"impl": "Pallas"}, {"task": "L1/ad"}, {"shape": {"rows": 1}}])
def test_an_entry_that_no_case_could_use_is_pointed_out(change, tmp_path, capsys):
    arguments = Namespace(tuned=tmp_path / "tuned.json", no_tuned=False)
    usable = replace(ENTRIES[0], shape=SUITE.tasks["L1/add"].sizes["LARGE"])
    store.add(arguments.tuned, usable)
    assert (len(stored_winners(arguments)), capsys.readouterr().err) == (1, "")
    store.add(arguments.tuned, replace(usable, **change))
    stored_winners(arguments)
    assert str(*change.values()) in capsys.readouterr().err


CONFLICT = [*LINES[:3], "<<<<<<< HEAD\n", LINES[3], "=======\n", ">>>>>>> other\n", *LINES[4:]]
FAULTS = {
    "it is empty": "",
    "line 4 column": TEXT[:100],
    "merge conflict at line 4": "".join(CONFLICT),
    "has format 2; this version reads 1; upgrade": TEXT.replace('"format": 1', '"format": 2'),
    "format cannot be '1'": TEXT.replace('"format": 1', '"format": "1"'),
    "lacks 'entries'": (ROOT / "tests/data/format1-compile.json").read_text(),
    "entries[0] lacks 'config'": TEXT.replace('"config"', '"confg"'),
    "entries[0].shape.rows cannot be '8192'": TEXT.replace("8192", '"8192"'),
    "entries[0].dtype cannot be 'bfloat16'": TEXT.replace("bf16", "bfloat16"),
    "stray characters: 'L1/add '": TEXT.replace("L1/add", "L1/add "),
    "stray characters: 'NVIDIA\\xa0A100": TEXT.replace("NVIDIA ", "NVIDIA\xa0"),
    "entries[1] is a second, different one": TEXT.replace("A100-SXM4-80GB", "H100 80GB HBM3"),
    "the key 'vectors' twice": TEXT.replace('"vectors"', '"vectors": 1, "vectors"'),
    "holds 1e999": TEXT.replace("120.5", "1e999"),
    "recursion": "[" * 200_000,
    "16 MiB limit": TEXT + " " * store.MAX_FILE_BYTES,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_file_is_named_with_its_fault_and_never_overwritten(cause, path):
    path.write_text(FAULTS[cause], encoding="utf-8")
    with pytest.raises(UsageError) as error:
        store.add(path, replace(ENTRIES[0], dtype="f32"))
    assert cause in str(error.value)
    assert str(path) in str(error.value)
    assert path.read_text(encoding="utf-8") == FAULTS[cause]
