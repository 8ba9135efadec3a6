import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsfast.forecasting import InputError, read_series
from tsfast.forecasting.io.table_layout import split_cells

DAYS = pd.date_range("2024-01-01", periods=40, name="date")
TABLE = pd.DataFrame({"load": np.arange(40) ** 2 * 3.25 - 1000, "Température °C": np.arange(40) % 7 * 1.0}, DAYS)
CLEAN = TABLE.to_csv(lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "series.csv"

    def write_and_read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_series(path, **options)

    return write_and_read


def assert_tables_equal(actual, expected):
    assert list(actual.index) == list(expected.index)
    assert list(actual.columns) == list(expected.columns)
    np.testing.assert_array_equal(actual.to_numpy(), expected.to_numpy(np.float64), strict=True)


def format_numbers(number, separator=";"):
    return TABLE.map(number).to_csv(sep=separator)


SAME_TABLE = {
    "clean": CLEAN,
    "semicolons": TABLE.to_csv(sep=";"),
    "tabs": TABLE.to_csv(sep="\t"),
    "bars": TABLE.to_csv(sep="|"),
    "spaces": TABLE.to_csv(sep=" "),
    "space after separator": CLEAN.replace(",", ", "),
    "all quoted": TABLE.to_csv(quoting=1),
    "decimal commas": TABLE.to_csv(sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(decimal=","),
    "thousands commas": format_numbers("{:,.2f}".format, ","),
    "thousands points": format_numbers(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
    "thousands spaces": format_numbers(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", "\u00a0")),
    "accounting": format_numbers(lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}"),
    "typographic minus": CLEAN.replace(",-", ",\u2212"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": TABLE.to_csv(sep="\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Load report, final\n\n" + CLEAN,
    "dated title": "2024-03-01\n" + CLEAN,
    "export details": "sep=,\nExported,2024-03-01\nRows,40\nSite,North\n" + CLEAN,
    "units row": f"{HEADER}\nUTC,kW,°C\n{BODY}",
    "totals and a note": CLEAN + "Total,1,2\n\nSource: meter 7\n",
    "empty rows": CLEAN.replace("\n", "\n,,\n\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "named empty column": TABLE.assign(spare=np.nan).to_csv(),
    "text column": TABLE.assign(note="fine; really, yes").to_csv(),
    "saved index": TABLE.reset_index().to_csv(),
    "index saved twice": TABLE.reset_index().rename_axis("Unnamed: 0").reset_index().to_csv(),
    "index with holes": TABLE.reset_index().set_axis(np.arange(40) ** 2).to_csv(),
    "unnamed time": TABLE.rename_axis(None).to_csv(),
    "time last": TABLE.assign(when=DAYS).to_csv(index=False),
    "yfinance": "Price,load,Température °C\nTicker,XY,XY\nDate,,\n" + BODY,
    "yfinance, resaved": ("Price,load,Température °C\nTicker,XY,XY\nDate,,\n" + BODY).replace("\n", ",\n"),
    "R's row names": HEADER + "".join(f'\n"{row}",{line}' for row, line in enumerate(BODY.splitlines(), 1)),
    "the date twice": TABLE.assign(year=DAYS.year, Month=DAYS.month, decimal=2024 + np.arange(40) / 366).to_csv(),
    "a status": TABLE.assign(status=["final"] * 30 + ["provisional"] * 10).to_csv(),
    "one id": TABLE.assign(unique_id="A").to_csv(),
    "quoted commas": TABLE.assign(note=["a, " * 30_000] + [""] * 39).to_csv(),
    "row counter": TABLE.assign(entry=np.arange(40) + 7).to_csv(),
    "id with gaps": TABLE.assign(entry_id=np.arange(40) ** 2).to_csv(),
    "constant identifiers": TABLE.assign(STATION=725300, Latitude=41.98).to_csv(),
    "unix time too": TABLE.assign(unix=DAYS.as_unit("s").asi8).to_csv(),
    "sentence above spaces": "Readings taken each day at the depot\n" + TABLE.to_csv(sep=" "),
    "sentence above commas": "Readings taken at the depot, north gate, each morning, by staff\n" + CLEAN,
    "newest first": TABLE[::-1].to_csv(),
    "shuffled": TABLE.sample(frac=1, random_state=0).to_csv(),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_table(read_content, form):
    assert_tables_equal(read_content(SAME_TABLE[form]), TABLE)


@pytest.mark.parametrize(
    ("freq", "date_format"),
    [
        *[("D", f) for f in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%y-%m-%d", "%Y/%m/%d", "%Y%m%d")],
        *[("D", f) for f in ("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%d%b%Y")],
        *[("7h", f) for f in ("%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%Y%m%d%H")],
        *[("70min", f) for f in ("%d/%m/%Y %H.%M.%S", "%Y-%m-%d %H.%M", "%d.%m.%Y %Hh%M", "%Y-%m-%d_%H-%M-%S")],
        *[("h", f) for f in ("%Y-%m-%d %I-%p", "%d/%m/%Y %I %p", "%Y-%m-%d %I%p")],
        ("70min", "%b %d, %Y %I.%M %p"),
        *[("MS", f) for f in ("%Y-%m", "%m/%Y", "%b %Y", "%b-%y", "%Y%m", "%YM%m")],
        ("W-MON", "%G-W%V"),
    ],
)
def test_date_formats(read_content, freq, date_format):
    table = TABLE.set_axis(pd.date_range("2023-12-20", periods=40, freq=freq, name="date"))
    actual = read_content(table.to_csv(date_format=date_format))
    assert_tables_equal(actual, table)
    assert actual.index.name == "date"


@given(
    start=st.dates(pd.Timestamp("1970-01-01").date(), pd.Timestamp("2060-01-01").date()),
    freq=st.sampled_from(["h", "D", "B", "W", "MS", "ME"]),
    rows=st.integers(3, 40),
    date_format=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%y/%m/%d"]),
)
def test_dates_are_parsed_correctly_or_rejected(read_content, start, freq, rows, date_format):
    table = TABLE[:rows].set_axis(pd.date_range(start, periods=rows, freq=freq))
    try:
        assert_tables_equal(read_content(table.to_csv(date_format=f"{date_format} %H:%M")), table)
    except InputError as error:
        assert "--dayfirst" in str(error)


@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=40),
    form=st.sampled_from([(",", "."), (";", ","), ("\t", "."), (",", ",")]),
)
def test_floats_round_trip_exactly(read_content, values, form):
    table = pd.DataFrame({"x": values, "y": 0.5}, DAYS[: len(values)])
    assert_tables_equal(read_content(table.to_csv(sep=form[0], decimal=form[1]), missing=[], columns=["x", "y"]), table)


def test_quarters(read_content):
    assert list(read_content("quarter,x\n2023Q4,1\n2024Q1,5\n2024Q2,2\n").index.strftime("%Y-%m")) == [
        "2023-10",
        "2024-01",
        "2024-04",
    ]


@pytest.mark.parametrize(
    ("freq", "parts"),
    [
        *[("90min", {"Time": f, "Date": "%d/%m/%Y"}) for f in ("%H:%M:%S", "%H.%M.%S", "%H.%M", "%Hh%M", "%H%M")],
        ("h", {"a": "%H.%M.%S", "b": "%d.%m.%Y"}),
        ("h", {"day": "%Y-%m-%d", "at": "%I %p"}),
        ("h", {"dteday": "%Y-%m-%d", "hr": "%H"}),
        ("h", {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H"}),
        ("h", {"YEAR": "%Y", "MO": "%m", "DY": "%d", "HR": "%H"}),
        ("h", {"Tag": "%d", "Monat": "%m", "Jahr": "%Y", "Uhrzeit": "%H:%M"}),
        ("90min", {"#YY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M"}),
        ("D", {"año": "%Y", "mes": "%m", "día": "%d"}),
        ("D", {"YEAR": "%Y", "DOY": "%j"}),
        ("W-MON", {"year": "%G", "week": "%V"}),
        ("MS", {"Year": "%Y", "Month": "%B"}),
    ],
    ids=str,
)
def test_time_in_several_columns(read_content, freq, parts):
    table = TABLE.set_axis(pd.date_range("2023-12-30", periods=40, freq=freq))
    split = table.assign(**{name: table.index.strftime(date_format) for name, date_format in parts.items()})
    assert_tables_equal(read_content(split.to_csv(index=False, sep=";", decimal=",")), table)


@pytest.mark.parametrize("date_format", ["{}", "{:02}:00", "{}00"])
def test_hours_may_be_counted_up_to_24(read_content, date_format):
    hours = pd.date_range("2024-01-01", periods=40, freq="h")
    split = TABLE.assign(date=hours.date, hour=(hours.hour + 1).map(date_format.format))
    assert_tables_equal(read_content(split.to_csv(index=False)), TABLE.set_axis(hours.shift(1)))


def test_min_column_is_not_a_minute(read_content):
    table = TABLE.assign(min=np.arange(40) % 9)
    assert_tables_equal(
        read_content(table.assign(year=2024, month=DAYS.month, day=DAYS.day).to_csv(index=False)), table
    )


def test_days_column_is_not_a_day_of_month(read_content):
    table = TABLE.assign(days=np.arange(40) % 9 + 20).set_axis(months := pd.date_range("2020", periods=40, freq="MS"))
    assert_tables_equal(read_content(table.assign(year=months.year, month=months.month).to_csv(index=False)), table)


def test_several_tickers_under_a_stacked_header(read_content):
    table = pd.concat({"Close": TABLE, "Open": TABLE + 1}, axis=1, names=["Price", "Ticker"])
    assert_tables_equal(read_content(table.to_csv()), table.set_axis(table.columns.map(" ".join), axis=1))


@pytest.mark.parametrize(
    ("zone", "day", "freq"),
    [
        ("America/New_York", "2021-11-07", "h"),
        ("Europe/Berlin", "2024-10-27", "15min"),
        ("Australia/Sydney", "2024-04-07", "30min"),
    ],
)
def test_hour_that_local_time_repeats_is_averaged(read_content, caplog, zone, day, freq):
    table = TABLE.set_axis(pd.date_range(day, periods=40, freq=freq, tz=zone).tz_localize(None))
    assert_tables_equal(read_content(table.to_csv()), table.groupby(level=0).mean())
    assert day in caplog.text
    with pytest.raises(InputError, match="--duplicates"):
        read_content(table.shift(3, "D").to_csv())


def test_guessed_encoding_is_reported(read_content, caplog):
    read_content(CLEAN)
    assert not caplog.text
    read_content(CLEAN.replace("Température °C", "温度").encode("gbk"))
    assert re.search("cp1252.*--encoding", caplog.text)


def make_long_table(ids, name="unique_id", shift=0):
    parts = [TABLE[["load"]].add(at).shift(at * shift, "D").assign(**{name: one}) for at, one in enumerate(ids)]
    return pd.concat(parts)


@pytest.mark.parametrize(
    ("name", "ids"), [("unique_id", ["B", "A"]), ("fruit", ["fig", "pear"]), ("store_nbr", [7, 3])]
)
def test_long_format_is_pivoted(read_content, name, ids):
    expected = pd.DataFrame({str(one): TABLE["load"] + at for at, one in enumerate(ids)})
    long = make_long_table(ids, name)
    assert_tables_equal(read_content(long.to_csv()), expected)
    assert_tables_equal(read_content(long.sort_index(kind="stable").to_csv(), duplicates="mean"), expected)
    assert_tables_equal(read_content(long.to_csv(), columns=[str(ids[1])]), expected.iloc[:, 1:])
    assert_tables_equal(read_content(long[:40].to_csv(), columns=[str(ids[0])]), expected.iloc[:, :1])


def test_two_ids_and_two_values(read_content):
    long = pd.concat(make_long_table(["a", "b"], "item").assign(store=store, cost=2.5) for store in ("N", "S"))
    actual = read_content(long.to_csv())
    assert list(actual) == [f"{item} {store} {value}" for store in "NS" for item in "ab" for value in ("load", "cost")]
    assert list(actual["b S load"]) == list(TABLE["load"] + 1)


@pytest.mark.parametrize("name", ["unique_id", "fruit"])
@pytest.mark.parametrize("shift", [39, 40])
def test_series_that_follow_one_another_are_never_joined(read_content, name, shift):
    content = make_long_table(["A", "B"], name, shift).to_csv()
    with pytest.raises(InputError, match=f"column '{name}' seems to name several series"):
        read_content(content)
    assert list(read_content(content, columns=["B"])["B"]) == list(TABLE["load"] + 1)
    assert len(read_content(content, id_column=[], duplicates="last")) == 40 + shift


def test_merging_is_not_advised_for_several_series(read_content):
    long = make_long_table([1, 2], "k")
    for table, advice in [(long, "--id-column 'k'"), (long.drop(columns="k"), "several series")]:
        with pytest.raises(InputError, match=advice) as error_info:
            read_content(table.to_csv())
        assert "--duplicates" not in str(error_info.value)
    assert list(read_content(long.to_csv(), id_column="k")) == ["1", "2"]


def test_quoted_commas_do_not_widen_the_table():
    cells, _ = split_cells('x,y\n1,"' + 'say ""a"", ' * 20_000 + '\n,"\n2, 5" pipe\n3,4', ",")
    assert cells.shape == (4, 2)


def test_utc_offsets_across_a_clock_change(read_content):
    hourly = TABLE.set_axis(pd.date_range("2024-10-26", periods=40, freq="h", tz="Europe/Berlin"))
    assert_tables_equal(read_content(hourly.to_csv()), hourly)
    daily = TABLE.set_axis(pd.date_range("2024-10-01", periods=40, tz="Europe/Berlin"))
    assert_tables_equal(read_content(daily.to_csv()), daily.tz_localize(None))


@pytest.mark.parametrize("times", [np.arange(1980, 2020), np.arange(40) / 4, 1_700_000_000_000_000_001 + np.arange(40)])
@pytest.mark.parametrize("saved_index", [False, True])
def test_numeric_time(read_content, times, saved_index):
    assert_tables_equal(
        read_content(TABLE.assign(x=times).reset_index(drop=True).to_csv(index=saved_index)), TABLE.set_axis(times)
    )


def test_numbers_as_column_names(read_content):
    table = TABLE.set_axis(["0", "1"], axis=1)
    assert_tables_equal(read_content("A title\n" + table.to_csv()), table)


def test_file_without_header_keeps_its_first_row(read_content):
    assert_tables_equal(read_content(BODY), TABLE.set_axis(["column 2", "column 3"], axis=1))


@pytest.mark.parametrize("blank", ["", "NaN", "n/a", "-", "?", "***", "#DIV/0!"])
def test_blank_cells_stay_missing(read_content, blank):
    assert_tables_equal(read_content(CLEAN.replace("-1000.0", blank)), TABLE.replace(-1000.0, np.nan))


def test_ambiguous_dates_need_the_flag(read_content):
    content = TABLE[:12].to_csv(date_format="%d/%m/%Y")
    with pytest.raises(InputError, match=r"row 3.*'02/01/2024'.*--dayfirst"):
        read_content(content)
    assert read_content(content, dayfirst=True).index[1] == pd.Timestamp("2024-01-02")
    assert read_content(content, dayfirst=False).index[1] == pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_ambiguous_numbers_need_the_flag(read_content, mark, other):
    content = f"date;x\n2024-01-01;1{mark}234\n2024-01-02;987\n"
    with pytest.raises(InputError, match=r"row 2.*--decimal"):
        read_content(content)
    assert list(read_content(content, decimal=mark)["x"]) == [1.234, 987]
    assert list(read_content(content, decimal=other)["x"]) == [1234, 987]


def test_duplicate_timestamps_need_the_flag(read_content):
    content = CLEAN + "2024-01-01,0,0\n"
    with pytest.raises(InputError, match=r"duplicate timestamps: 2024-01-01.*--duplicates"):
        read_content(content)
    assert [read_content(content, duplicates=how).iloc[0, 0] for how in ("first", "last", "mean")] == [-1000, 0, -500]


def test_identifiers_are_reported_and_can_be_selected(read_content, caplog):
    table = TABLE.assign(entry_id=np.arange(40), rain=0, tariff=0.25)
    assert list(read_content(table.to_csv())) == [*TABLE, "rain", "tariff"]
    assert "identifiers: 'entry_id'" in caplog.text
    assert list(read_content(table.to_csv(), columns=["load", "entry_id"])) == ["load", "entry_id"]
    assert list(read_content(table[["entry_id"]].to_csv())) == ["entry_id"]
    with pytest.raises(InputError, match=r"no column of numbers.*'entry_id'.*--columns"):
        read_content(table[["entry_id"]].assign(level=np.nan).to_csv())


def test_series_of_a_long_table_with_a_counter_can_be_selected(read_content):
    content = make_long_table(["A", "B"]).assign(entry=np.arange(80)).to_csv()
    assert list(read_content(content)) == list(read_content(content, columns=["A", "B"])) == ["A", "B"]


def test_number_suffix_is_reported(read_content, caplog):
    content = TABLE.assign(volume="199.65K").to_csv()
    assert_tables_equal(read_content(content), TABLE)
    assert "'volume' (remove the suffix 'K'" in caplog.text
    with pytest.raises(InputError, match="suffix 'K'"):
        read_content(content, columns=["load", "volume"])


def test_options_override_detection(read_content):
    assert list(read_content("date,цена\n2024-01-01,1\n".encode("cp1251"), encoding="cp1251")) == ["цена"]
    assert_tables_equal(
        read_content(TABLE.to_csv(date_format="%j of %Y"), time_column="date", date_format="%j of %Y"), TABLE
    )
    assert_tables_equal(read_content(TABLE.to_csv(sep="~"), separator="~"), TABLE)
    assert_tables_equal(read_content(CLEAN.replace(",0.0\n", ",broken\n"), columns=["LOAD"]), TABLE[["load"]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (b"PK\x03\x04\x00\x00\x08\x00", "save it as CSV"),
        ("date,load\n" + BODY, "row 2 has 3 fields but the header in row 1 names 2"),
        (CLEAN.replace("-996.75", "-996,75"), "row 3 has 4 fields"),
        (CLEAN.replace("-1000.0", "about 5"), "row 2, column 'load': 'about 5'"),
        (CLEAN.replace("-996.75", "inf"), "row 3, column 'load': 'inf'"),
        (CLEAN.replace("-996.75", '"-996,75"'), "row 3, column 'load': '-996,75' does not fit the decimal mark"),
        (CLEAN.replace("-996.75", '"-996.75'), "unclosed quotation mark"),
        (CLEAN.replace("2024-01-01", "first"), "row 2, column 'date': cannot read 'first'"),
        (CLEAN.replace("2024-01-05", ""), "row 6, column 'date': cannot read ''"),
        (CLEAN.replace("2024-02-09", "2024-02-31"), "row 41, column 'date': cannot read '2024-02-31'"),
        (CLEAN.replace("2024-01-05", "2024-01-05 00:00Z"), "row 6, column 'date': some timestamps have a UTC offset"),
        (CLEAN + "\nYearly totals\n,a,b\n2023,1,2\n2024,3,4\n", "row 44 is the header of a second table"),
        ("Readings taken each day at the depot\n" + BODY.replace(",", " "), "row 1 has more words than"),
        ("date,x,x\n" + BODY, "several columns are named 'x'"),
        (TABLE.to_csv(index=False), "--time-column"),
        ("1.5," * 40_000, "one line"),
        ("1.5," * 40_000 + "\n1", "the limit is 20,000"),
        (("1.5," * 4000 + "\n") * 3, "under 10 rows"),
        (CLEAN + BODY * 10 + "," * 10_000, "row 442 has 10,001 fields, far more"),
        (TABLE.to_json(indent=1, date_format="iso"), "JSON"),
        (
            "year,month,day,x\n2024,2,28,1\n2024,2,30,2\n",
            "row 3: columns 'year', 'month', 'day' hold '2024', '2', '30'",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_name_the_cause(read_content, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_content(content)
