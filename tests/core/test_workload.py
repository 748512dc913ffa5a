import csv
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.devices import H100
from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.table import number
from tuner.core.workload import BUILT_IN, Row, parse_shape, read_workload, workload_text
from tuner.jobs.tune.sizing import weighted_time
from tuner.search.effort import shares

HEADER = "batch,heads,q_len,head_dim"
CLEAN = f"{HEADER},dtype,causal,weight\n64,24,64,32,fp16,false,0.5\n1,32,2048,128,bf16,true,3\n"
ROWS = [
    Row(Problem(64, 24, 64, 32), 0.5),
    Row(Problem(1, 32, 2048, 128, dtype="bf16", causal=True), 3),
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workload(path)

    return read


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line feed": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "capitals": CLEAN.upper(),
    "names as words": CLEAN.replace("q_len", "Q Len").replace("head_dim", "headDim"),
    "spaces": CLEAN.replace(",", " , "),
    "no-break spaces": CLEAN.replace(",", ",\xa0"),
    "quotes": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,,\n \n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "title": "Shapes of our model, by batch,,,\nExported 2025-01-31 10:20\n\n" + CLEAN,
    "title that names a column": "Batch\n" + CLEAN.replace(",", ";"),
    "comments": "# batch, heads\n" + CLEAN + "# 1,2,3,4 was too small\n",
    "title that names most columns": "Shapes by batch, heads, q_len, head_dim\n" + CLEAN,
    "title with dates and figures": "Run,2025-01-31,31.01.2025,1.5,2.5,3.5,7\n" + CLEAN,
    "title with a stray quote": '"Our shapes\n' + CLEAN,
    "wrapped name": CLEAN.replace("head_dim", '"Head\nDim"'),
    "comment with a quote": CLEAN.replace("weight\n", 'weight\n# a "b\n'),
    "comment with a cell of two lines": CLEAN + '# a,"b\nc",,\n',
    "full-width thousands": CLEAN.replace("2048", "\uff12\uff0c\uff10\uff14\uff18"),
    "comments in quotes": CLEAN + '"# one, two",,,\n"# 1","2","3","4"\n#note\n',
    "comment of two lines": CLEAN + '"# one\ntwo",,,\n',
    "full-width forms": CLEAN.replace("0.5", "\uff10\uff0e\uff15").replace("fp", "\uff46\uff50"),
    "rows wider than a cell may be": CLEAN.replace(",", ";").replace("\n", ";" * 140_000 + "\n"),
    "bars": CLEAN.replace(",", "|"),
    "rows as wide as a spreadsheet": CLEAN.replace("\n", "," * 16_384 + "\n"),
    "two files joined": CLEAN.replace("0.5\n", "0.5\n\ufeff" + CLEAN.partition("\n")[0] + "\n"),
    "other dtype names": CLEAN.replace("fp16", "float16").replace("bf16", "torch.bfloat16"),
    "half": CLEAN.replace("fp16", "Half"),
    "other truths": CLEAN.replace("false", "0").replace("true", "Yes"),
    "whole numbers with a point": CLEAN.replace("64,", "64.0,"),
    "exponents": CLEAN.replace("2048", "2.048E+03"),
    "thousands": CLEAN.replace("2048", '"2,048"'),
    "empty cells for defaults": CLEAN.replace("fp16,false", ","),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    assert read(SAVED[name]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: found no header"),
        ("1,2,3,4\n", "line 1: no header stands above this row"),
        (f"1,2,3,4\n{HEADER}\n1,2,3,8\n", "line 1: no header stands above this row"),
        (f"{HEADER}\n\n", "has a header but no rows"),
        (f"Title\n{HEADER},casual\n1,2,3,4,\n", "line 2: unknown column 'casual'.*'causal'"),
        (f"{HEADER},Batch\n1,2,3,4,5\n", "line 1: the column batch appears twice"),
        ("batch,heads,q_len\n1,2,3\n", "line 1: the header lacks head_dim"),
        (f"{HEADER}\n1,2,3\n", "line 2: head_dim must be given"),
        (f"{HEADER}\n1,2,3,4,bf16\n", "line 2: cell 5, 'bf16', stands under no column"),
        (f"{HEADER}\n\n1,2,3,4\n\n1,2,x,4\n", "line 5: q_len 'x' is not a number"),
        (f"{HEADER}\n1,2,3.5,4\n", "line 2: q_len '3.5' is not a whole number"),
        (f"{HEADER}\n1,2,4.000,4\n", "line 2: q_len '4.000' is ambiguous"),
        (f"{HEADER}\n0,2,3,4\n", "line 2: batch must be from 1"),
        (f"{HEADER},kv_heads\n1,32,3,4,5\n", "line 2: kv_heads 5 does not divide heads 32"),
        (f"{HEADER},dtype\n1,2,3,4,float64\n", "line 2: unknown dtype 'float64'"),
        (f"{HEADER},causal\n1,2,3,4,-1\n", "line 2: causal '-1' must be true or false"),
        (f"{HEADER},weight\n1,2,3,4,0\n", "line 2: weight must be above 0"),
        (f"{HEADER},weight\n1,2,3,4,nan\n", "line 2: weight 'nan' is not a number"),
        (f"{HEADER},mask_shape\n1,2,3,4,b11k\n", "line 2: mask_shape is given without mask"),
        (f'{HEADER},group\n1,2,3,4,"a\n5,6,7,8,b\n', "line 2: a quote is never closed"),
        (f'{HEADER},group\n1,2,3,4,"a\nb"\n1,2,x,4,c\n', "line 4: q_len 'x'"),
        (f"group,{HEADER}\na,1,2,3,4\nTotal,1,2,3,4\n", "line 3: this is a row of totals"),
        (f"group,{HEADER}\nSubtotals:,1,2,3,4\n", "line 2: this is a row of totals"),
        (f'{HEADER}\n# a,"b\n1,2,3,4\n# c,"d\n', "line 2: a quote is never closed"),
        (f"1.0,2.0,3.0,4.0\n{HEADER}\n1,2,3,8\n", "line 1: no header stands above this row"),
        (f"Title\n1;2;2.048;4;a\n{HEADER}\n1,2,3,8\n", "line 2: no header stands above this row"),
        (f"batch,heads,q_len\n1,2,3\n{HEADER}\n1,2,3,8\n", "line 1: the header lacks head_dim"),
        (f"batch,heads,qlen,head_dim\n1.0,2,3,4\n{HEADER}\n", "line 1: unknown column 'qlen'"),
        (f"{HEADER}\n1.0,2.0,3.0,4.0\n{HEADER},dtype\n1,2,3,8,fp32\n", "line 3: this header diff"),
        (f"{HEADER}\n1,2,3,4\nheads,batch,q_len,head_dim\n1,2,3,8\n", "line 3: this header diff"),
        (f"{HEADER}\n1,2,3,4\nA second title\n1,2,3,8\n", "line 3: batch 'A second title'"),
        (f"{HEADER}\n#REF!,2,3,4\n", "line 2: batch '#REF!' is not a number"),
        (f'{HEADER},group\n1,2,3,4,"\n1,2,3,8,"\n', "line 2: a quote is never closed"),
        (f'group,{HEADER}\n"a,1,2,3,4\nb",1,2,3,8\n', "line 2: a quote is never closed"),
        ('batch,heads,group,q_len,head_dim\n1,2,"a,3,4\n1,2,b",3,8\n', "line 2: a quote is never"),
        (f'{HEADER},group\n1,2,3,4,"a', "line 2: a quote is never closed"),
        (f"{HEADER}\n1,2,10\xb3,4\n", "line 2: q_len '10\xb3' is not a number"),
        (f"{HEADER},weight\n1,2,3,4,1e308\n", "line 2: weight '1e308' is over the limit"),
        (f"{HEADER},softcap\n1,2,3,4,1e39\n", "line 2: softcap '1e39' is over the limit"),
        (b"PK\x03\x04\x14\x00\x00\x00", "is not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=f"shapes.csv {message}"):
        read(content)


@pytest.mark.parametrize(
    ("text", "separator", "value"),
    [
        ("1,234.5", ",", 1234.5),
        ("1.234,5", ";", 1234.5),
        ("1\xa0234,5", ";", 1234.5),
        ("1.048.576", ";", 1048576),
        ("1.500", ",", 1.5),
        ("0,125", ";", 0.125),
    ],
)
def test_local_numbers(text, separator, value):
    assert number(text, separator) == value


@pytest.mark.parametrize("text", ["1.500", "1,500"])
def test_a_lone_mark_before_three_digits_is_not_guessed_between_semicolons(text):
    with pytest.raises(ValueError, match="ambiguous"):
        number(text, ";")


def test_repeats_add_their_weights(read):
    assert [row.weight for row in read(f"{HEADER}\n1,2,3,4\n1,2,3,8\n1,2,3,4\n")] == [2, 1]


def test_a_group_that_looks_like_a_comment_is_a_row(read):
    assert read(f"group,{HEADER}\n#1,1,2,3,4\n") == [Row(Problem(1, 2, 3, 4), 1, "#1")]


def test_a_first_group_may_take_two_lines(read):
    assert read(f'group,{HEADER}\n"a\nb",1,2,3,4\n') == [Row(Problem(1, 2, 3, 4), 1, "a\nb")]


@pytest.mark.parametrize("group", ["#", "# 1 model"])
def test_quotes_tell_a_first_group_from_a_comment(read, group):
    notes = '"# a note, in one cell",,\n"# a note",in two cells,\n'
    text = f'group,{HEADER}\n"{group}",1,2,3,4\n{notes}b,1,2,3,8\n'
    assert [row.group for row in read(text)] == [group, "b"]
    with pytest.warns(RuntimeWarning, match=r"shapes.csv: each of the lines \[2\] is left out"):
        assert [row.group for row in read(text.replace('"', "", 2))] == ["b"]


def test_the_extreme_weights_that_are_read_can_share_a_budget(read):
    rows = read(f"{HEADER},weight\n" + f"{2**30},{2**30},{2**30},8,1e38\n" * 2 + "1,1,1,8,1e-320")
    assert [row.weight for row in rows] == [2e38, 1e-320]
    large, small = shares([weighted_time(row, H100) for row in rows])
    assert large > small > 0
    assert large + small == pytest.approx(2)


def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, CLEAN.encode())
    os.close(into)
    assert read_workload(f"/dev/fd/{out}") == ROWS
    os.close(out)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_workloads_survive_being_written(read, name):
    rows = read_workload(name)
    assert len(rows) >= 5
    assert read(workload_text(rows)) == rows


def test_a_wrong_name_or_path_says_which_it_was(tmp_path):
    with pytest.raises(UsageError, match="unknown workload 'lco'; did you mean 'lc0'"):
        read_workload("lco")
    with pytest.raises(UsageError, match=r"cannot read .*absent\.csv: No such file"):
        read_workload(tmp_path / "absent.csv")
    with pytest.raises(UsageError, match=r"cannot read ~no-such-user/a\.csv: No such file"):
        read_workload("~no-such-user/a.csv")
    with pytest.raises(UsageError, match="File name too long"):
        read_workload("a" * 300)


def test_shape_takes_what_a_file_takes():
    text = "Batch=1, heads = 32,q-len=2048.0,head_dim=128,dtype=BFloat16,causal=TRUE,weight=3,"
    assert parse_shape(text) == ROWS[1]


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (",causal", "'causal' has no value"),
        (",dtype=", "'dtype=' has no value"),
        (",batch=2", "batch is given twice"),
        (",dtpye=fp16", "unknown field 'dtpye'; did you mean 'dtype'"),
    ],
)
def test_a_bad_shape_is_refused(tail, message):
    with pytest.raises(UsageError, match=f"--shape .*: {message}"):
        parse_shape("batch=1,heads=2,q_len=3,head_dim=4" + tail)


@given(
    group=st.text("=+-@'\",;|#\n aé1").map(str.strip).filter(lambda text: text.count("1") < 3),
    weight=st.floats(1e-9, 1e18),
    window=st.none() | st.integers(0, 9999),
    softcap=st.none() | st.floats(0.001, 1000),
)
def test_written_rows_read_back_and_hold_no_formula(
    tmp_path_factory, group, weight, window, softcap
):
    problem = Problem(1, 4, 3, 8, kv_heads=2, window_left=window, softcap=softcap, layout="bhld")
    rows = [Row(problem, weight, group), Row(Problem(2, 2, 2, 16))]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(text := workload_text(rows), encoding="utf-8")
    assert read_workload(path) == rows
    assert read_workload(path)[0].problem.layout == "bhld"
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
