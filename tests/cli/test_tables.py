"""Files as people save them give the clean file's cells."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import close
from torch_erm.cli.categories import coded
from torch_erm.cli.tables import Reading, bulk, delimited, read_table, rows

CLEAN = "area,town,price\n1.5,Oslo,1200.25\n,Bern,-20\n2.25,Oslo,3\n4,,0.5\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
GAPLESS = CLEAN.replace("\n,", "\nNA,").replace(",,", ",?,")
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": GAPLESS.replace(",", "   "),
    "decimal commas": SEMICOLONS,
    "points between thousands": SEMICOLONS.replace("1200", "1.200"),
    "commas between thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "declared separator": "sep=;\n" + SEMICOLONS,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last line break": CLEAN.rstrip(),
    "titles": "Sales, by town\nExported today\n\n" + CLEAN,
    "padded titles": "Sales,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n2.25", "\n\n,,\n2.25") + "\n\n",
    "padding": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "padded quotes": re.sub(r",([^,\n]+)", r', "\1"', CLEAN),
    "letter case": CLEAN.upper().replace("OSLO", "oslo", 1),
    "final point": CLEAN.replace("Oslo", "Oslo.", 1),
    "full width": CLEAN.replace("Oslo", "Ｏｓｌｏ", 1).replace("-20", "−２０"),
    "NA and ?": GAPLESS,
    "last separator": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "7.75,Total,1183.75\n",
    "unnamed row numbers": "area town price\n0 1.5 Oslo 1200.25\n1 NaN Bern -20\n"
    "2 2.25 Oslo 3\n3 4 NaN 0.5\n",
}


@pytest.fixture(params=["by row", "in bulk"])
def read(request, tmp_path, monkeypatch):
    """Long files take another path, which short ones are made to take too."""
    if request.param == "in bulk":
        monkeypatch.setattr(delimited, "HEAD_CELLS", 0)

    def read(text, **options):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return read_table(tmp_path / "table.csv", Reading(**options))

    return read


def check(table):
    close(table.numbers("area"), [1.5, np.nan, 2.25, 4])
    close(table.numbers("price"), [1200.25, -20, 3, 0.5])
    assert coded(table.column("town"), ["Bern", "Oslo"], False).tolist() == [1, 0, 1, -1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("expected", [("price",), ()])
def test_forms_of_text(read, form, expected):
    check(read(FORMS[form], expected=expected))


def test_other_kinds_of_file(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "a.txt").write_text(CLEAN, "utf-16")
    frame = pd.read_csv(tmp_path / "a.csv.gz")
    frame.astype({"town": "category"}).to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"about": ["a cover sheet"]}).to_excel(book, sheet_name="cover")
        frame.to_excel(book, sheet_name="sales", startrow=2, index=False)
    for name in ("a.csv.gz", "a.parquet", "a.xlsx"):
        check(read_table(tmp_path / name, Reading(expected=("price",))))
    check(read_table(tmp_path / "a.txt", Reading(encoding="utf-16")))


def test_libsvm_features_keep_their_numbers(tmp_path):
    (tmp_path / "a").write_text("+1 2:0.5 7:3 # remark\n-1 7:-1\n-1\n")
    table = read_table(tmp_path / "a", Reading())
    found = [table.numbers(name) for name in ("label", "feature2", "feature7", "feature3")]
    close(found, [[1, -1, -1], [0.5, 0, 0], [3, -1, 0], [0, 0, 0]])


def test_numbers_typed_as_text_in_a_workbook(tmp_path):
    cells = {"us": ["1,200.25", 1.234], "de": ["1.200,25", "3,5"], "mixed": ["3,5", 1.234]}
    pd.DataFrame(cells).to_excel(tmp_path / "a.xlsx", index=False)
    table = read_table(tmp_path / "a.xlsx", Reading())
    close([table.numbers("us"), table.numbers("de")], [[1200.25, 1.234], [1200.25, 3.5]])
    with pytest.raises(ValueError, match="--decimal"):
        table.numbers("mixed")


def test_durations_are_days_whatever_their_unit(tmp_path):
    spans = pd.Series(pd.to_timedelta([36, 6], unit="h"))
    frame = pd.DataFrame({unit: spans.dt.as_unit(unit) for unit in ("s", "ns")})
    frame.to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet", Reading())
    close([table.numbers("s"), table.numbers("ns")], [[1.5, 0.25]] * 2)


@pytest.mark.parametrize(
    "dates", ["1970-01-14 1970-02-01", "14.01.1970 01.02.1970", "1/14/1970 2/1/1970"]
)
def test_dates_are_days_since_1970(read, dates):
    table = read("day,y\n" + "".join(f"{date},1\n" for date in dates.split()))
    close(table.column("day").values(), [13, 31])


@pytest.mark.parametrize(
    ("text", "option", "settled", "value"),
    [
        ("x;y\n1.234;1\n5;2\n", "--decimal", {"decimal": ","}, 1234),
        ("x;y\n1,234;1\n5;2\n", "--decimal", {"decimal": ","}, 1.234),
        ('x,y\n"1,234",1\n5,2\n', "--decimal", {"decimal": "."}, 1234),
        ("x,y\n01/02/1970,1\n03/04/1970,2\n", "--date-format", {"date_format": "%d/%m/%Y"}, 31),
    ],
)
def test_an_ambiguous_form_names_the_option_that_settles_it(read, text, option, settled, value):
    with pytest.raises(ValueError, match=option):
        read(text).column("x")
    assert read(text, **settled).column("x").values()[0] == value


def test_a_category_named_total_is_no_row_of_totals(read):
    assert len(read("brand,price\nAral,1.5\nEsso,1.6\nTotal,1.7\n").rows) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("oops,1", "row 15003, column 'x' has 'oops'"),
        ("inf,1", "row 15003, column 'x' is infinite"),
        ("1,2,3", "row 15003 has 3 cells"),
        ("1", "row 15003 has 1 cell"),
        ('"1,2', "row 15003 has a quote"),
    ],
)
def test_a_fault_far_down_a_file_is_named(tmp_path, line, message):
    assert rows.HEAD_CELLS < 30_000
    (tmp_path / "a.csv").write_text("Title\nx,y\n" + "1.5,2\n" * 14_999 + f"\n{line}\n1,2\n")
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "a.csv", Reading(expected=("y",))).column("x")


def test_a_long_file_is_read_in_bulk(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "gather")
    monkeypatch.setattr(bulk, "_BLOCK_BYTES", 2**14)
    (tmp_path / "a.csv").write_text("Title\n\n" + SEMICOLONS + SEMICOLONS.partition("\n")[2] * 2999)
    table = read_table(tmp_path / "a.csv", Reading())
    close(table.numbers("price"), [1200.25, -20, 3, 0.5] * 3000)
    assert table.rows.tolist() == list(range(4, 12_004))


@given(
    st.lists(
        st.tuples(st.floats(-1e30, 1e30), st.text('ab,;"\n é', min_size=1).filter(str.strip)),
        min_size=2,
        max_size=8,
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
)
def test_what_pandas_writes_is_read_back(read, cells, marks):
    frame = pd.DataFrame([(0.5, "a"), *cells], columns=["x", "words"])
    table = read(frame.to_csv(sep=marks[0], decimal=marks[1], index=False), expected=("x",))
    assert table.numbers("x").tolist() == frame.x.tolist()
    assert [cell.strip() for cell in table.spelled("words")] == frame.words.str.strip().tolist()
