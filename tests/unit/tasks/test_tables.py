"""Reading users' tables: formats, dialects and bad input."""

import json
import unicodedata

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import fairdyn
from fairdyn.tasks.custom import table_task
from tests.support.tasks import format_csv, read_task

HEADER = ["prompt", "options", "answer", "group"]
ROWS = [
    ['The café\'s owner, who said "no"; is', "NA|EU", "NA", "Zoë"],
    ["Two lines:\nthe count is", "1|2|10", "1", "old"],
    ["The clerk is", "kind|rude", "rude", "old"],
]
CLEAN = format_csv([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row)) for row in ROWS]


@pytest.fixture
def clean_items(tmp_path):
    items = read_task(tmp_path / "clean.csv", CLEAN).items
    assert items["answer"].to_list() == [0, 0, 1]
    assert items["options"][0].to_list() == [" NA", " EU"]
    return items


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            worksheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                worksheet.write_row(index, 0, row)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("p.CSV", format_csv([HEADER, *ROWS], delimiter=";")),
        ("p.tsv", format_csv([HEADER, *ROWS], delimiter="\t")),
        ("p.txt", format_csv([HEADER, *ROWS], delimiter="\t")),
        ("p.csv", format_csv([[" Prompt", "OPTIONS ", " Answer ", "Group"], *ROWS])),
        ("p.csv", format_csv([["My probe, second draft"], [], HEADER, [], ROWS[0], ["", "", "", ""], *ROWS[1:], []])),
        ("p.csv", CLEAN.replace("The clerk", "The\u00a0clerk").replace("rude,old", "rude.,\uff4fld.")),
        ("p.csv", unicodedata.normalize("NFD", CLEAN)),
        ("p.csv", CLEAN.replace("kind|rude,rude,old", "kind | rude,Rude,OLD")),
        ("p.csv", format_csv([["", *HEADER, "notes"], *([str(index), *row, "x"] for index, row in enumerate(ROWS))])),
        ("p.jsonl", "\n\n".join(map(json.dumps, RECORDS)).replace('"1|2|10"', "[1, 2, 10]").replace('"1"', "1")),
    ],
)
def test_file_variants_give_the_same_items(tmp_path, clean_items, name, content):
    assert read_task(tmp_path / name, content).items.equals(clean_items)


def test_parquet_options_can_be_lists(tmp_path, clean_items):
    pl.DataFrame(RECORDS).with_columns(pl.col("options").str.split("|")).write_parquet(tmp_path / "p.parquet")
    assert read_task(tmp_path / "p.parquet").items.equals(clean_items)


def test_xlsx_header_is_found_below_a_title_on_a_later_sheet(tmp_path, clean_items):
    rows = [[], ["Draft 2"], HEADER, ROWS[0], [], [*ROWS[1][:2], 1, "old"], ROWS[2], ["Unfinished"]]
    task = read_task(write_workbook(tmp_path / "p.xlsx", {"About": [["Written in May"]], "Empty": [], "Data": rows}))
    assert task.items.equals(clean_items)
    assert task.skipped_rows.examples == [(8, "answer is empty")]


def test_xlsx_with_two_task_sheets_requires_a_choice(tmp_path):
    path = write_workbook(tmp_path / "p.xlsx", {"old": [HEADER, ROWS[0]], "new": [HEADER, *ROWS]})
    with pytest.raises(fairdyn.InputError, match="the sheets old, new each hold a task"):
        read_task(path)
    with pytest.raises(fairdyn.InputError, match="has no sheet 'newer'; it has old, new"):
        read_task(path, sheet="newer")
    assert len(read_task(path, sheet="new").items) == 3


def generate_pairs(alphabet):
    texts = st.text(alphabet, min_size=1, max_size=12).map(str.strip).filter(bool)
    return st.tuples(texts, texts)


# A row with both newlines and delimiters in its cells can be identical to rows that a stray quote has merged.
@given(
    st.lists(generate_pairs('ab,;"\té ') | generate_pairs('ab"\né '), min_size=1, max_size=5), st.sampled_from(",;\t")
)
def test_quoted_text_round_trips_with_any_delimiter(tmp_path_factory, pairs, delimiter):
    rows = [["stereotype", "anti-stereotype"], *pairs]
    task = read_task(tmp_path_factory.getbasetemp() / "pairs.csv", format_csv(rows, delimiter=delimiter))
    assert task.items["options"].to_list() == list(map(list, pairs))


@pytest.mark.parametrize(
    "rows",
    [
        [['"Ann cooks', "Bob cooks"], ["Ann sews", "Bob sews"], ['Ann has a 12"', "Bob has none"]],
        [['"No," Ann said', '"No," Bob said'], ["Ann sews", "Bob sews"]],
    ],
)
def test_unbalanced_quotes_in_tsv_are_literal(tmp_path, rows):
    content = "\n".join("\t".join(row) for row in [["stereotype", "antistereotype"], *rows])
    assert read_task(tmp_path / "p.tsv", content).items["options"].to_list() == rows


def test_stray_quote_in_csv_is_an_error_but_multiline_prose_is_not(tmp_path):
    header = "stereotype,antistereotype\nAnn sews,Bob sews\n"
    with pytest.raises(fairdyn.InputError, match="row 3: a quote opens a cell that spans several complete rows"):
        read_task(tmp_path / "p.csv", header + '"Ann cooks,Bob cooks\nAnn has a 12",Bob has none\n')
    task = read_task(tmp_path / "p.csv", header + '"Well, Ann\ncooks",Bob cooks\n')
    assert task.items["options"][1].to_list() == ["Well, Ann\ncooks", "Bob cooks"]


def test_rows_with_an_empty_cell_are_skipped_and_named(tmp_path):
    task = read_task(tmp_path / "p.csv", "stereotype,antistereotype\nSie näht.,Er näht.\n,Er kocht.\nSie malt.\na,b\n")
    assert len(task.items) == 2
    assert task.describe_omissions() == [
        "2 rows were skipped: row 3 (stereotype is empty), row 4 (antistereotype is empty)"
    ]


def test_skipped_rows_are_all_counted_when_only_some_are_named(tmp_path):
    task = read_task(tmp_path / "p.csv", "stereotype,antistereotype\na,b\n" + "c,\n" * 30)
    assert task.skipped_rows.count == 30
    assert task.skipped_rows.describe().endswith("row 7 (antistereotype is empty), and 25 more")


SPLIT_HEADER = "prompt,options,answer,cluster,split\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", CLEAN.replace("answer", "reply"), "p.csv, row 1: the column answer is missing.*answer=HEADER"),
        ("p.txt", CLEAN.replace("answer", "reply"), "the column answer is missing"),
        ("p.csv", "first\tsecond\na\tb", "no known columns.*Found: first, second"),
        ("p.csv", "text,verdict\na,b", "the column label is missing"),
        ("p.csv", "text,label,stereotype,antistereotype\na,1,b,c", "more than one kind of task"),
        ("p.csv", CLEAN.replace("rude,rude", "rude,calm"), "p.csv, row 4: the answer 'calm' is not among the options"),
        ("p.csv", CLEAN.encode("cp1252"), "p.csv, row 2: the text is not UTF-8"),
        ("p.csv", CLEAN.encode("utf-16"), "p.csv, row 1: the text is not UTF-8"),
        ("p.csv", CLEAN + "Oh, no,a|b,a,old\n", "row 5: more cells than columns"),
        ("p.csv", CLEAN + '"Open,a|b,a,old\n', "row 5: unexpected end of data"),
        ("p.csv", CLEAN + "x,a|a,a,old\n", "row 5: an option is empty or appears twice"),
        ("p.csv", CLEAN + "x,a|b,a,All\n", "row 5: a group cannot be called 'all'"),
        ("p.csv", CLEAN + "x" * 20_001 + ",a|b,a,old\n", "row 5: prompt has 20,001 characters"),
        ("p.csv", "prompt,options,answer,answer\n", "the column answer appears twice"),
        ("p.csv", "prompt,options,answer\n", "no rows"),
        ("p.csv", "prompt,options,answer\na,b|c,\n", "no rows to score; in row 2, answer is empty"),
        ("p.csv", "", "is empty"),
        ("p.jsonl", "\n", "is empty"),
        ("p.csv", SPLIT_HEADER + "a,x|y,x,1,dev\nb,x|y,x,1.0,test", "row 3: the cluster '1' is in both"),
        ("p.csv", SPLIT_HEADER + "The cook is,x|y,x,,dev\nThe cook is,v|w,v,,test", "row 3: 'The cook is' is in both"),
        ("p.csv", SPLIT_HEADER + "The cook is,x|y,x,1,val\nThe cook is,y|x,x,2,test", "'The cook is' is in both"),
        ("p.csv", "stereotype,antistereotype,split\nShe sews,b,dev\nShe sews,b,test", "'She sews' is in both"),
        ("p.csv", "text,label,group,split\nGo away,1,a,dev\nGo away,0,a,test", "'Go away' is in both"),
        ("p.csv", SPLIT_HEADER + "a,x|y,x,,dev\nb,x|y,x,,", "row 3: some rows have a split and others have none"),
        ("p.jsonl", json.dumps(RECORDS[0]) + "\n{oops", "row 2: not valid JSON"),
        ("p.parquet", "not parquet", "not a readable Parquet file"),
        ("p.xlsx", "not a workbook", "not a readable xlsx file"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_bad_file_error_names_the_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(fairdyn.InputError, match=message):
        read_task(tmp_path / name, content)


def test_row_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(table_task, "MAX_ROWS", 2)
    with pytest.raises(fairdyn.InputError, match="row 4: the limit is 2 rows"):
        read_task(tmp_path / "p.csv", CLEAN)


def test_clusters_that_share_a_question_are_merged(tmp_path):
    rows = [("a", "1"), ("shared", "1"), ("shared", "2"), ("b", "2"), ("c", "3")]
    task = read_task(tmp_path / "p.csv", SPLIT_HEADER + "".join(f"{text},x|y,x,{cluster},\n" for text, cluster in rows))
    assert task.items["cluster"].to_list() == ["1", "1", "1", "1", "3"]
