import csv
import io
import pickle
import shlex

import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mvca_dask import BudgetError, InputError, open_matrix
from mvca_dask._cli import main
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._matrix.origin import open_variable
from mvca_dask._storage.convert import convert

CLEAN = "name,a,b\nZoë,1.5,-2\nBo Li,1200.25,0.125\nCy,7,3\n"
VALUES = [[1.5, -2], [1200.25, 0.125], [7, 3]]
BARE = "1.5,-2\n1200.25,0.125\n7,3\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read_text(text, saved_as="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(saved_as))
        matrix = open_matrix(tmp_path / "t.csv", **options)
        names = [None if n is None else list(n) for n in (matrix.row_names, matrix.feature_names)]
        return matrix._dataset.source.read(slice(None)).tolist(), *names

    return read_text


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "aligned": 'name   a   b\nZoë   1.5  -2\n"Bo Li"  1200.25 0.125\n  Cy 7 3\n',
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "grouped by points": EUROPEAN.replace("1200", "1.200"),
    "grouped by spaces": EUROPEAN.replace("1200", "1\u202f200"),
    "grouped by commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "quoted decimal commas": 'name,a,b\nZoë,"1,5",-2\nBo Li,"1200,25","0,125"\nCy,7,3\n',
    "other spellings": CLEAN.replace("1200", "１２００").replace("-2", "−2").replace("7", "+7.0E0"),
    "separator hint": "sep=;\n" + EUROPEAN,
    "title": "Survey, spring 2020, draft, final, v2\nMade by us\n\n" + CLEAN,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "notes": "Year,2020\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n  \n\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing on rows alone": CLEAN.replace("\n", ",\n").replace("b,", "b"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "export details": "# Exported: 2020-03-16\n# Source: a lab\n" + CLEAN,
    "names of groups above the header": "Who,Values,\n" + CLEAN,
    "empty corner": CLEAN.replace("name", ""),
    "R's short header": CLEAN.replace("name,", ""),
}


@pytest.mark.parametrize("text", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_a_table_as_people_save_it(read, text):
    assert read(text) == (VALUES, ["Zoë", "Bo Li", "Cy"], ["a", "b"])


@pytest.mark.parametrize("above", ["", "A title\n", "# a remark\n", "A title,\n"])
def test_no_row_is_lost_as_a_header(read, above):
    assert read(above + BARE) == (VALUES, None, None)


def test_names_without_a_header(read):
    assert read(CLEAN.partition("\n")[2]) == (VALUES, ["Zoë", "Bo Li", "Cy"], None)


def test_a_first_row_of_missing_values_is_data(read):
    assert_array_equal(read("NA,\n" + BARE)[0], [[np.nan, np.nan], *VALUES])


@pytest.mark.parametrize("text", ["w\n1.5\n2\n", "1.5\n2\n", "Title\nw\n1.5\n2"])
def test_a_single_column(read, text):
    assert read(text)[0] == [[1.5], [2]]


@given(st.data())
def test_what_pandas_saves_is_read_exactly(tmp_path_factory, data):
    shape = data.draw(st.tuples(st.integers(2, 9), st.integers(2, 9)))
    values = np.random.default_rng(data.draw(st.integers(0, 99))).normal(size=shape) * 1e3
    sep, decimal = data.draw(st.sampled_from([",.", ";,", ";.", "\t,", "\t.", ",,"]))
    index, named = data.draw(st.booleans()), data.draw(st.booleans())
    frame = pd.DataFrame(values).add_prefix("c, ") if named else pd.DataFrame(values)
    path = tmp_path_factory.mktemp("table") / "t.csv"
    frame.to_csv(path, sep=sep, decimal=decimal, index=index, header=named or index)
    assert_array_equal(open_matrix(path)._dataset.source.read(slice(None)), values)


@pytest.mark.parametrize(
    ("text", "cause", "options", "expected"),
    [
        ("a;b\n1,234;5\n", "'1,234'.*--decimal", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n1.234;5\n", "'1.234'.*--decimal", {"decimal": ","}, [[1234, 5]]),
        ("w\n1,5\n2,25\n", "--decimal", {"decimal": ","}, [[1.5], [2.25]]),
        (
            "id,400,410\n7,2,1\n9,4,3\n",
            "Line 1.*--no-header",
            {"header": True},
            [[7, 2, 1], [9, 4, 3]],
        ),
        ("0,1,2\n.5,3,1\n", "counts up.*--no-header", {"header": True}, [[0.5, 3, 1]]),
        ("0,1,2\n.5,3,1\n", "--no-header", {"header": False}, [[0, 1, 2], [0.5, 3, 1]]),
        ("n,2001,2002,2003\np,5,3,4\n", "--header", {"header": True}, [[5, 3, 4]]),
        ("a,kind\n1,x\n2,y\n", "'kind'.*--drop-columns", {"drop_columns": ["kind"]}, [[1], [2]]),
        ("k,a\nm,1\nm,2\nf,3\nf,4\n", "'k'.*--row-names", {"row_names": "k"}, [[1], [2], [3], [4]]),
        ("p,a\n5%,1\n6%,2\n", "'p'", {"drop_columns": ["0"]}, [[1], [2]]),
        ("id,a\n1_2,5\n3,6\n", "Line 2.*'1_2'", {"row_names": 0}, [[5], [6]]),
        ("p,,\nq,1,2\nr,4,3\n", "--skip-rows", {"skip_rows": 1}, [[1, 2], [4, 3]]),
        ("a,b\nkg,m\n2,1\n", "lines 1 and 2.*--skip-rows", {"skip_rows": 1}, [[2, 1]]),
        ("n,a,b\n,-,-\np,2,1\n", "lines 1 and 2", {"skip_rows": 1, "header": True}, [[2, 1]]),
        (",3,1\np,2,1\n", "empty corner", {"header": False}, [[3, 1], [2, 1]]),
        ("n,2001,2005\np,2.5,1\n", "counts up", {"header": True}, [[2.5, 1]]),
        ("Plots, spring\n1.5,3,2\n", "no heading", {"row_names": False}, [[1.5, 3, 2]]),
        ("n,a\nx;y,1\nx;z,2\n", "--delimiter", {"delimiter": ","}, [[1], [2]]),
        ("40,38,36,34\n.1,.5,.2,.3\n", "up or down", {"header": True}, [[0.1, 0.5, 0.2, 0.3]]),
        ("400.5,410.2,431.1\n.1,.5,.2\n", "--header", {"header": True}, [[0.1, 0.5, 0.2]]),
        ("n,a\np,1\nTotal,1\n", "'Total'.*--row-names", {"row_names": "n"}, [[1], [1]]),
    ],
)
def test_doubt_names_the_option_that_settles_it(read, text, cause, options, expected):
    with pytest.raises(InputError, match=cause):
        read(text)
    assert read(text, **options)[0] == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for(read, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read(CLEAN, encoding)
    assert read(CLEAN, encoding, encoding=encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        (CLEAN + "Di,1\n", "Line 5 .* 2 cell"),
        (CLEAN + "Di,1,2,3\n", "Line 5 .* 4 cell"),
        (CLEAN + "Di,1,oops\n", "Line 5 .*'oops' in the column 'b'"),
        (CLEAN + CLEAN, "Line 5 .*'a'"),
        ("a;b\n1.5;2\n1,5;2\n", "Line 3 .*'1,5'"),
        ("1,2\n4,6,5\n9,8,7\n3,1,2\n", "Line 1 .* 2 cell"),
        ("a,b,c\n1,2\n4,6,5\n9,8,7\n", "Line 2 .* 2 cell"),
        ("#DIV/0!,#REF!\n4,6\n9,8\n", "Line 1 .*'#DIV/0!'"),
        ('n,a\n"p,1\nq,5\n"r,7\ns,3\n', "quote on line 2"),
        ("1,x2,3\n4,6,5\n9,8,7\n", "Line 1 .*'x2'"),
    ],
)
def test_a_fault_is_named_by_its_line(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("names", "flag"), [("p,|q,|r,|Summe,", 0), ("p,|q,|r,|,", 0), ("|||", False)]
)
def test_a_row_of_totals_is_noticed_whatever_its_name(read, names, flag):
    rows = zip(names.split("|"), ["1.5,2", "5,3", "7,1", "13.5,6"], strict=True)
    text = "".join(f"{name}{values}\n" for name, values in rows)
    with pytest.raises(InputError, match=r"Line 4 .* adds up the rows above.*--row-names"):
        read(text)
    assert read(text, row_names=flag)[0][-1] == [13.5, 6]


def test_a_row_of_totals_is_noticed_in_a_table_too_large_to_load(tmp_path):
    (path := tmp_path / "t.csv").write_text("n,a\n" + "".join(f"r{i},2\n" for i in range(20_000)))
    path.write_text(path.read_text() + "Total,1\n")
    with dask.config.set({"mvca.memory": "100kB"}), pytest.raises(InputError, match="'Total'"):
        convert(path, tmp_path / "t.zarr")
    assert not (tmp_path / "t.zarr").exists()


def test_row_names_count_against_the_budget(read):
    text = "n,a\n" + "".join(f"r{i},2\n" for i in range(5000))
    with dask.config.set({"mvca.memory": "100kB"}):
        assert len(read(text, drop_columns=["n"])[0]) == 5000
        with pytest.raises(BudgetError, match="mvca-dask convert"):
            read(text)


@pytest.mark.parametrize("heading", ["id", "Sample ID", "PatientID", "index", "date", "day"])
def test_serial_numbers_are_not_taken_for_data_unasked(read, tmp_path, heading):
    text = f"{heading},a\n45293,5\n45294,1\n45366,2\n"
    with pytest.raises(InputError, match=f"'{heading}', may name the rows.*--row-names"):
        read(text)
    assert read(text, row_names=False)[2] == [heading, "a"]
    assert read(text.replace(heading, "lipid"))[2] == ["lipid", "a"]
    assert read(text, row_names=heading) == ([[5], [1], [2]], ["45293", "45294", "45366"], ["a"])
    fitted = open_matrix(tmp_path / "t.csv", row_names=heading)._recipe
    assert as_matrix(tmp_path / "t.csv", fitted).row_names[0] == "45293"


def test_the_days_of_a_trial_are_data(read):
    assert read("day,a\n3,5\n7,1\n14,2\n") == ([[3, 5], [7, 1], [14, 2]], None, ["day", "a"])


def test_dates_with_points_name_rows(read):
    assert read("day;a\n02.01.2024;5\n3.2.24;7\n") == ([[5], [7]], ["02.01.2024", "3.2.24"], ["a"])


def test_truth_values_are_numbers(read):
    assert read("ill,a\nTrue,2\nFALSE,1.5\n") == ([[1, 2], [0, 1.5]], None, ["ill", "a"])


def test_a_name_may_run_over_lines(read):
    assert read(CLEAN.replace("Bo Li", '"Li,\nBo"'))[:2] == (VALUES, ["Zoë", "Li,\nBo", "Cy"])


def test_a_mark_that_first_appears_far_down_is_not_guessed(read):

    text = "a\tb\n" + "2\t1\n" * 300_000
    assert read(text + "1.5\t1\n")[0][-1] == [1.5, 1]
    with pytest.raises(InputError, match=r"Line 300002 .*'1,500'.*--decimal"):
        read(text + "1,500\t1\n")


def saved_at_random(rng):
    """Return a table's values, and its text with several habits of saving at once."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = rng.integers(2, 12), rng.integers(2, 6)
    places = pick(0, 1, 2, 3)
    values = np.round(rng.normal(size=shape) * pick(3, 100, 5000), places)
    delimiter, decimal = pick(",.", ";,", ";.", "\t.", "\t,", ",,", "|.")
    # Between commas, and with no decimal comma anywhere, 1.234 is what the standard says it is.
    grouping = "," if decimal == "." else "." if places or delimiter != "," else ""
    marks = str.maketrans({".": decimal, ",": pick("", "", " ", grouping)})
    rows = [[f"{value:,.{places}f}".translate(marks) for value in row] for row in values]
    named = pick(None, "s{}", "Plot {}, north", "2020-01-1{}")
    if named:
        rows = [[named.format(index), *row] for index, row in enumerate(rows)]
    if pick(True, True, False):
        corner = [pick("", "name")] if named else []
        rows.insert(0, corner + [pick("c{}", "mass {} (kg)").format(i) for i in range(shape[1])])
    width = len(rows[0])
    rows.insert(rng.integers(len(rows) + 1), pick([], [""] * width))
    title = pick([], [], [["Survey 2020"]], [["Survey"] + [""] * (width - 1), []])
    left, right = pick([], [], [""]), pick([], [], [""])
    text = io.StringIO()
    quoting, end = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), pick("\n", "\r\n")
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end)
    writer.writerows([*title, *(left + row + right if row else [] for row in rows)])
    return values, pick("", "\ufeff") + text.getvalue()


def test_mixed_habits_give_the_values_or_name_an_option(read, rng):
    refusals = []
    for _ in range(200):
        values, text = saved_at_random(rng)
        try:
            assert read(text)[0] == values.tolist(), text
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) < 30
    assert all("(--" in message for message in refusals)


def test_the_convert_command_that_is_offered_works_as_it_stands(tmp_path, monkeypatch, values_of):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"é{row};1,234;x;{row}\n" for row in range(9000))
    (path := tmp_path / "my table.csv").write_text("1;2;3;4\n" + rows, "cp1252")
    options = {"decimal": ",", "header": True, "encoding": "cp1252", "drop_columns": [2]}
    with dask.config.set({"mvca.memory": "100kB"}):
        with pytest.raises(BudgetError) as refusal:
            open_matrix(path, row_names=True, **options)
        words = shlex.split(str(refusal.value).partition("Convert it once: ")[2])
        assert CliRunner().invoke(main, words[1:]).exit_code == 0
    assert values_of(open_matrix("converted.zarr")).tolist() == [[1.234, n] for n in range(9000)]


def test_a_table_far_too_large_is_refused_unread_and_then_converted(
    tmp_path, rng, values_of, monkeypatch
):
    monkeypatch.setattr("mvca_dask._sources.variable._LABEL_CHUNK_BYTES", 2**17)
    frame = pd.DataFrame(rng.integers(9, size=(9000, 8))).add_prefix("c").rename(index="r{}".format)
    frame.to_csv(path := tmp_path / "t.csv")
    with dask.config.set({"mvca.memory": "100kB"}):
        assert open_variable(path)[0].estimated
        with pytest.raises(BudgetError, match="mvca-dask convert"):
            open_matrix(path)
        convert(path, tmp_path / "t.zarr")
    matrix = open_matrix(tmp_path / "t.zarr")
    assert_array_equal(values_of(matrix), frame)
    assert_array_equal(matrix.row_names, frame.index)


@pytest.mark.parametrize(
    "above",
    [
        "band,1,2,3,4\nwavelength,400,410,420,430\n",
        "band,b1,b2,b3,b4\nwavelength,400,410,420,430\n",
        "id,b1,b2,b3,b4\ncentre,430.2,420.1,410.3,400\n",
    ],
)
@pytest.mark.parametrize("options", [{}, {"header": True}])
def test_a_second_header_of_numbers_is_no_sample(read, above, options):
    text = above + "p,.1,.5,.2,.3\nq,.1,.2,.4,.8\nr,.6,.5,.7,.3\n"
    with pytest.raises(InputError, match=r"Line 2 .* --skip-rows 1 --header"):
        read(text, **options)
    assert read(text, skip_rows=1, header=True)[1] == ["p", "q", "r"]
    assert len(read(text, skip_rows=0, header=True)[0]) == 4


@pytest.mark.parametrize("first", ["p,1,2,3,4", "p,100,250,300,900", "time,4,2,3,1"])
def test_one_sign_of_labels_is_not_enough_to_doubt_a_sample(read, first):
    assert len(read(f"n,a,b,c,d\n{first}\nq,5,1,4,2\nr,3,3,8,1\ns,2,7,1,1\n")[0]) == 4


@pytest.mark.parametrize("sep", [",", ";", "\t", " "])
def test_mixed_types_read_as_pandas_reads_them_across_pieces(tmp_path, rng, sep):
    n = 2000
    frame = pd.DataFrame(
        {
            "count": pd.array(rng.integers(-9, 9, n), "Int64"),
            "late": np.r_[np.ones(n - 1), 0.25].astype(object),
            "flag": pd.array(rng.random(n) > 0.5, "boolean"),
            "wide": rng.normal(size=n) * 10.0 ** rng.integers(-300, 300, n),
            "huge": rng.integers(2**63, size=n, dtype=np.uint64) * 2,
        },
        [f'Zoë "{row}",\nnorth' if row % 7 == 6 else f"r{row}" for row in range(n)],
    )
    frame.loc[frame.late == 1, "late"] = 1
    frame.iloc[3::11, [0, 2, 3]] = np.nan
    frame.iloc[5, 3] = -np.inf
    frame.to_csv(path := tmp_path / "t.csv", sep=sep, na_rep="NA", index_label="name")
    expected = pd.read_csv(path, sep=sep, index_col=0, float_precision="round_trip")
    with dask.config.set({"mvca.memory": "300kB"}):
        matrix = open_matrix(path)
    for copy in (matrix, pickle.loads(pickle.dumps(matrix))):
        assert_array_equal(copy._dataset.source.read(slice(None)), expected.astype(float))
    assert_array_equal(matrix.row_names, expected.index)


def test_a_source_pickles_without_its_values(tmp_path, rng):
    np.savetxt(path := tmp_path / "t.txt", rng.normal(size=(2000, 5)))
    assert len(pickle.dumps(open_matrix(path)._dataset.source)) < 5000
