import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxunfold as ju
from jaxunfold.io import files, iter_table, read_counts, read_matrix, read_table, read_vector, text

MATRIX = [[0.9, 0.3, 0.05], [0.1, 0.6, 0.25], [0.0, 0.1, 0.7]]
CLEAN = "0.9,0.3,0.05\n0.1,0.6,0.25\n0,0.1,0.7\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def file(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace(";", "\t"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
        "\ufeff" + CLEAN,
        "sep=;\n" + GERMAN,
        "Response of run 7,,\n\n" + CLEAN,
        "Exported,2024\nlow,middle,high\n" + CLEAN,
        "2024-01-01 export\n" + CLEAN,
        "# remark\n" + CLEAN + "# end\n",
        pd.DataFrame(MATRIX).to_csv(),
        pd.DataFrame(MATRIX, index=list("abc"), columns=list("xyz")).to_csv(),
        pd.DataFrame(MATRIX, index=list("abc")).to_csv(header=False),
    ],
)
def test_every_way_of_saving_a_matrix_reads_alike(file, content):
    assert read_matrix(file(content)).tolist() == MATRIX


@pytest.mark.parametrize(
    ("content", "message", "layout", "expected"),
    [
        ("0,1,2\n" + CLEAN, "line 1 counts upward", {"header": True}, MATRIX),
        ("Title\n1,2,3\n" + CLEAN, "line 2 counts upward", {"header": True}, MATRIX),
        ("0,1\n1,0\n", "line 1 counts upward", {"header": False, "index": False}, [[0, 1], [1, 0]]),
        ("bin,a,b\n1,5,6\n2,7,8\n", "from line 2.*number the rows", {"index": True}, [[5, 6], [7, 8]]),
        ("E,5,15\n5,3,4\n9,1,2\n", "line 1.*header=True", {"header": True, "index": True}, [[3, 4], [1, 2]]),
        ("1,234;5\n7;8\n", "line 1: '1,234' may be a fraction", {"decimal": ","}, [[1.234, 5], [7, 8]]),
        ("9;5\n1.234;8\n", "line 2: '1.234' may be a fraction", {"decimal": "."}, [[9, 5], [1.234, 8]]),
        ("0,9 0,3\n0,1 0,7\n", "line 1.*decimal=','", {"decimal": ","}, [[0.9, 0.3], [0.1, 0.7]]),
    ],
)
def test_an_ambiguous_matrix_is_refused_until_the_layout_is_stated(file, content, message, layout, expected):
    with pytest.raises(ju.InputError, match=message):
        read_matrix(file(content))
    assert read_matrix(file(content), **layout).tolist() == expected


@pytest.mark.parametrize("content", ["150,5\n149,25\n", "counts\n150,5\n149,25\n"])
def test_one_column_of_decimal_commas_is_never_two_columns(file, content):
    with pytest.raises(ju.InputError, match="decimal=','"):
        read_vector(file(content))
    assert read_vector(file(content), decimal=",").tolist() == [150.5, 149.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("5,6,7\n8,9\n", "line 2 has 2 cell"),
        ("5,6\n" * 1500 + "5,6,7\n", "line 1501 has 3 cell"),
        ("5,6\n7,\n", "line 2, column 2: the cell is empty"),
        (",6,5\n7,8,9\n", "line 1, column 1: the cell is empty"),
        ("1O0,6\n7,8\n", "line 1, column 1: '1O0' is not a number"),
        ("#DIV/0!,6\n7,8\n", "line 1, column 1"),
        ("n/a\n7\n8\n", "line 1, column 1"),
        ("about 5\n7\n8\n", "line 1"),
        ('"1,234.5",6\n7,8\n', "line 1.*thousands separators"),
        ("1.234,5;6,5\n7;8\n", "line 1.*thousands separators"),
        ("1 234;6\n7;8\n", "line 1.*thousands separators"),
        ("1.234\n987\n", "line 1.*thousands"),
        ("a,5\nb,6\nTotal,11\n", "line 3 is a row of totals"),
        ("a,b\n0,9,0,3\n0,1,0,7\n", "line 1 has 2 names, but line 2 has 4 cells"),
        ('5,6\n"7,8\n9",1\n', "line 2"),
        ("5,6\n# remark\n\n7,x\n", "line 4, column 2: 'x'"),
        ("low,n/a\nmiddle,7\nhigh,8\n", "line 1, column 2"),
        ("bin,counts\nlow,\nmiddle,7\n", "line 2, column 2: the cell is empty"),
        ("low,6\nmiddle,n/a\nhigh,8\n", "line 2, column 2"),
        ("a,b\n", "no row of numbers"),
        ("", "no row of numbers"),
        ("5,6\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_damaged_table_is_refused_by_line_and_cause(file, content, message):
    with pytest.raises(ju.InputError, match=f"table.csv.*{message}"):
        read_matrix(file(content))


@pytest.mark.parametrize("content", ["150\n0\n7\n", "150 0 7", "Counts\n150\n0\n7", ",0\n0,150\n1,0\n2,7\n"])
def test_a_vector_is_a_row_or_a_column(file, content):
    assert read_vector(file(content)).tolist() == [150, 0, 7]


@pytest.mark.parametrize("content", ["15.000\n7.250\n", "counts\n15.000\n7.250\n", "15.000,7.250\n"])
def test_counts_that_may_mean_thousands_are_refused_until_the_mark_is_stated(file, content):
    with pytest.raises(ju.InputError, match=r"'15.000' may be a fraction or a count of thousands.*decimal='.'"):
        read_counts(file(content))
    assert read_counts(file(content), decimal=".").tolist() == read_vector(file(content)).tolist() == [15, 7.25]


def test_counts_may_stand_beside_words_but_not_beside_damaged_numbers(file):
    assert read_counts(file("counts,note\n15,checked\n7,twice\n")).tolist() == [15, 7]
    for cell in ("#REF!", "n/a", ""):
        with pytest.raises(ju.InputError, match="line 2, column 2"):
            read_counts(file(f"centre,counts\n0.5,{cell}\n1.5,{cell}\n"))


def test_a_cut_off_line_or_quotation_loses_no_event_in_silence(file):
    with pytest.raises(ju.InputError, match="line 3 has 2 cell"):
        read_table(file("a,b,c\n5,6,7\n8,9"), ["a"])
    with pytest.raises(ju.InputError, match="quotation mark"):
        read_table(file('a,note\n5,"one\n6,two"\n7,three\n'), ["a"])


def test_a_column_is_chosen_by_name_in_any_case(file):
    path = file("My run\nBin;Raw Counts\n-;-\n1;1,5\n2;2,5\n")
    assert read_vector(f"{path}:raw_counts").tolist() == [1.5, 2.5]
    with pytest.raises(ju.InputError, match=r"which column.*'Bin', 'Raw Counts'"):
        read_vector(path)
    with pytest.raises(ju.InputError, match="more than one column"):
        read_table(file("e,e\n5,6\n"), ["e"])


def test_events_may_hold_words_gaps_and_flags(file):
    table = read_table(file('source,true,reco,seen\n"Crab, M1",5,,False\nVela,7,\N{MINUS SIGN}6.5,TRUE\n'))
    np.testing.assert_equal(table, {"true": [5, 7], "reco": [np.nan, -6.5], "seen": [0, 1]})


def test_numpy_headers_and_compression(file, tmp_path):
    np.savetxt(tmp_path / "events.txt", [[5, 6], [7, 8]], header="true reco")
    packed = file(gzip.compress((tmp_path / "events.txt").read_bytes()), "events.txt.gz")
    assert read_table(packed, ["reco"])["reco"].tolist() == [6, 8]


def test_limits(file, monkeypatch):
    path = file("5,6\n" * 10)
    monkeypatch.setattr(files, "MAX_NUMBERS", 15)
    with pytest.raises(ju.InputError, match="more than the 15"):
        read_matrix(path)
    monkeypatch.setattr(text, "MAX_BYTES", 15)
    with pytest.raises(ju.InputError, match="only in chunks"):
        read_table(path)
    assert [len(chunk["0"]) for chunk in iter_table(path, rows=4)] == [4, 4, 2]
    monkeypatch.setattr(text, "MAX_LINE", 3)
    with pytest.raises(ju.InputError, match="line 1 is longer"):
        list(iter_table(path))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=2, max_size=4),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " ."]),
    st.sampled_from(["", "Title\n", "a|b|c\n"]),
    st.sampled_from(["{!r}", "{:.3f}", "{:g}", "{:.2E}"]),
)
def test_a_table_is_read_right_or_refused(tmp_path_factory, rows, marks, top, style):
    cells = [[style.format(x) for x in row] for row in rows]
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_text((top + "\n".join(map("|".join, cells))).translate(str.maketrans("|.", marks)))
    try:
        assert read_matrix(path).tolist() == [list(map(float, row)) for row in cells]
    except ju.InputError as error:
        assert "may " in str(error)


def test_an_empty_cell_in_a_single_column_is_no_bin_to_drop(file):
    for content in ("15\n7\n\n3\n", "counts\n\n15\n7\n", "15,\n7,\n,\n3,\n", "15\n\n7\n"):
        with pytest.raises(ju.InputError, match=r"above line \d a cell is empty"):
            read_counts(file(content))
    for content in ("Run\n\ncounts\n15\n# remark\n7\n3\n\n# end\n", "15\r\r\n7\r\r\n3\r\r\n"):
        assert read_counts(file(content)).tolist() == [15, 7, 3]


def test_an_empty_outer_column_of_a_matrix_is_not_dropped_in_silence(file):
    for position in (0, 2):
        frame = pd.DataFrame(np.insert(np.array(MATRIX)[:, 1:], position, np.nan, axis=1))
        path = file(frame.to_csv(header=False, index=False))
        with pytest.raises(ju.InputError, match="first or last column is empty"):
            read_matrix(path)
        assert read_matrix(path, index=False).shape == (3, 2)


def test_the_header_of_a_series_is_never_unfolded_as_a_count(file):
    for counts in ([150, 150], [150.0, 150.0]):
        path = file(pd.Series(counts).to_csv(index=False))
        with pytest.raises(ju.InputError, match="header=True"):
            ju.unfold(ju.Response(np.eye(2)), read_counts(path))
        assert read_counts(path, header=True).tolist() == counts
    assert read_counts(file("0\n150\n")).tolist() == [0, 150]
