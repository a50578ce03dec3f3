import json
import sys

import pytest

from qat_harness.data import table_file
from qat_harness.data.table import Row, read_table
from qat_harness.errors import DataError, HarnessWarning

pytestmark = pytest.mark.filterwarnings("error::qat_harness.errors.HarnessWarning")

TWO_ROWS = "text,label\ngood,1\nbad,0\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_one(folder, name, content, **columns):
    return read_table(write(folder, {name: content}) / name, **columns)


def contents(catalogue, split="train"):
    return [(*row.texts, catalogue.classes[row.label]) for row in catalogue.splits[split]]


def write_parquet(path, labels, names):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"idx": range(len(labels)), "sentence": ["007"] * len(labels), "label": labels})
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nNA,1\n007,0\nnull,1\n"),
        ("a.CSV", "\ufeff\r\n Label ;Text;\r\n1,0;NA;\r\n;;\r\n0;007\r\n1;null"),
        ("a.csv", "sep=;\ntext;label\nNA;1\n007;0\nnull;1\n"),
        ("a.csv", "# Exported: 2024\nReviews,,\n,,\nid,text,label\n1,NA,1\n2,007,0\n3,null,1\n"),
        ("a.csv", 'text, label\nNA, "1"\n007, "0"\nnull, "1"\n'),
        ("a.csv", "text,label\nNA,1\ntext,label\n007,0\nnull,1\n"),
        ("a.tsv", "\tutterance\tlabel\tlabel_text\n0\tNA\t1.0\tyes\n1\t007\t0.0\tno\n2\tnull\t1e0\tyes\n"),
        ("a.jsonl", '{"text": "NA", "label": 1}\n\n{"label": "0", "text": "007"}\n{"text": "null", "label": 1.0}\n'),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    catalogue = read_one(tmp_path, name, content)
    assert contents(catalogue) == [("NA", "1"), ("007", "0"), ("null", "1")]
    assert (catalogue.classes, catalogue.named) == (["0", "1"], False)


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"opens\t0\nplain\t1\ncloses"\t0\n', ['"opens', "plain", 'closes"']),
        ('"Hi," he said\t0\n"all"\t1\n', ['"Hi," he said', '"all"']),
        ('"say ""hi"""\t0\nplain\t1\n', ['say "hi"', "plain"]),
        ('"two\nlines"\t0\n"a\ttab"\t1\n', ["two\nlines", "a\ttab"]),
    ],
)
def test_quotes_in_a_tsv_never_join_rows(tmp_path, body, texts):
    assert [row.texts[0] for row in read_one(tmp_path, "a.tsv", "text\tlabel\n" + body).splits["train"]] == texts


def test_a_long_text_is_read_whole(tmp_path):
    assert contents(read_one(tmp_path, "a.csv", TWO_ROWS + "x" * 200_000 + ",1"))[2] == ("x" * 200_000, "1")


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("hypothesis,premise,genre,gold_label", {}, ("b", "a", "d")),
        ("index,question,sentence,label", {}, ("b", "c", "d")),
        ("pairID,left,right,Class", {}, ("b", "c", "d")),
        ("category,text,user,label", {}, ("b", "d")),
        ("w,x,y,z", {"text_columns": ["Y", "w"], "label_column": "x"}, ("c", "a", "b")),
    ],
)
def test_columns_are_found_by_name(tmp_path, header, columns, expected):
    assert contents(read_one(tmp_path, "a.csv", f"{header}\na,b,c,d\n", **columns)) == [expected]


def test_numbers_are_in_numeric_order_and_cover_all_splits(tmp_path):
    catalogue = read_table(write(tmp_path, {"train.csv": "text,label\na,10\n\nb,-1\n", "dev.csv": "label,text\n2,c\n"}))
    assert catalogue.classes == ["-1", "2", "10"]
    assert catalogue.splits["train"][1] == Row(("b",), 0, f"{tmp_path / 'train.csv'}, row 4")
    assert contents(catalogue, "val") == [("c", "2")]


def test_a_word_among_numbers_is_warned_of(tmp_path):
    with pytest.warns(HarnessWarning, match="row 6 has 'n/a'"):
        assert read_one(tmp_path, "a.csv", "Title\n\n" + TWO_ROWS + "a,n/a\n").classes == ["0", "1", "n/a"]


def test_names_that_differ_in_case_or_spaces_are_one_class(tmp_path):
    catalogue = read_one(tmp_path, "a.csv", "text,label\na,Spam\nb, ham \nc,SPAM\n")
    assert (catalogue.classes, catalogue.named) == (["ham", "Spam"], True)
    assert [row.label for row in catalogue.splits["train"]] == [1, 0, 1]


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (["dev.csv"], {"val": 2}),
        (["reviews.csv", "README.md"], {"train": 2}),
        (["imdb_train.csv", "imdb_test.csv"], {"train": 2, "test": 2}),
        (["data/train-00000-of-00002-9f3a.csv", "data/train-00001-of-00002-c0de.csv"], {"train": 4}),
        (["train/0.csv", "validation/0.csv", "validation/1.csv"], {"train": 2, "val": 4}),
    ],
)
def test_names_give_the_splits(tmp_path, names, sizes):
    catalogue = read_table(write(tmp_path, dict.fromkeys(names, TWO_ROWS)))
    assert {split: len(rows) for split, rows in catalogue.splits.items()} == sizes


@pytest.mark.parametrize(
    ("name", "content"),
    [("test.csv", "id,text\n0,a\n"), ("test.csv", "text,label\na,-1\nb,\n"), ("submission.csv", TWO_ROWS)],
)
def test_a_file_that_cannot_be_used_is_left_out_with_a_warning(tmp_path, name, content):
    with pytest.warns(HarnessWarning, match=name):
        catalogue = read_table(write(tmp_path, {"train.csv": TWO_ROWS, name: content}))
    assert (list(catalogue.splits), catalogue.classes) == (["train"], ["0", "1"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "text,stars\na,1\n"}, r"\['text', 'stars'\].*dataset.label_column"),
        ({"a.csv": "x,y,z,label\na,b,c,1\n"}, r"\['x', 'y', 'z', 'label'\].*dataset.text_columns"),
        ({"a.csv": "text,text,label\na,b,1\n"}, "more than one column 'text'"),
        ({"a.csv": TWO_ROWS + "so, so,1\n"}, r"a.csv, row 4 has 3 cell"),
        ({"a.csv": TWO_ROWS + '"open,1\nnext,0\n'}, "a.csv, row 4 has a quote"),
        ({"a.tsv": 'text\tlabel\n"opens\t0\nshort\ncloses"\t1\n'}, "a.tsv, row 3 has 1 cell"),
        ({"a.csv": TWO_ROWS + "a,\n"}, "row 4 has nothing under 'label'"),
        ({"a.csv": TWO_ROWS + " ,1\n"}, "row 4 has nothing under 'text'"),
        ({"a.csv": TWO_ROWS + "a,.5\n"}, "row 4 has the label .5"),
        ({"a.csv": TWO_ROWS + "a,NaN\n"}, "row 4 has the label NaN"),
        ({"a.csv": "text,label\n"}, "no rows"),
        ({"a.csv": "text,label\ncafé,1\n".encode("cp1252")}, "not UTF-8"),
        ({"a.jsonl": '{"text": "a", "label": 1}\n{"text": "b"\n'}, "a.jsonl, row 2 is not JSON"),
        ({"a.jsonl": '{"text": "a", "label": NaN}\n'}, "row 1 has nothing under 'label'"),
        ({"a.jsonl": '{"text": "a", "label": [1, 2]}\n'}, "row 1 holds a list"),
        ({"a.xlsx": ""}, "neither is nor holds a table"),
        ({"a.csv": TWO_ROWS, "b.csv": TWO_ROWS}, "none is named for a split"),
        ({"train.csv": TWO_ROWS, "train.tsv": TWO_ROWS}, "more than one format"),
        ({"train.csv": TWO_ROWS, "dev.csv": "text\na\n"}, "dev.csv has no column 'label'"),
        ({"train.csv": TWO_ROWS, "test.csv": "text,label\n0,a film\n"}, "test.csv, row 2 has the label 'a film'"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_table(write(tmp_path, files))


def test_too_much_text_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "LARGEST_TEXT", 10)
    with pytest.raises(DataError, match="the limit is"):
        read_one(tmp_path, "a.csv", b"\xff" * 11)


@pytest.mark.parametrize(
    ("names", "classes", "labels"), [(["z", "y", "x"], ["z", "y", "x"], [2, 0]), ([], ["0", "2"], [1, 0])]
)
def test_parquet_keeps_the_class_names_of_hugging_face(tmp_path, names, classes, labels):
    write_parquet(tmp_path / "train-00000-of-00001.parquet", [2, 0], names)
    catalogue = read_table(tmp_path)
    assert (catalogue.classes, catalogue.named) == (classes, bool(names))
    assert [(row.texts, row.label) for row in catalogue.splits["train"]] == [(("007",), label) for label in labels]


def test_a_number_without_a_stored_name_is_refused(tmp_path):
    write_parquet(tmp_path / "train.parquet", [1, -1], ["no", "yes"])
    with pytest.raises(DataError, match="row 2 has the label -1"):
        read_table(tmp_path)


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="Install qat_harness with its `parquet` extra"):
        read_one(tmp_path, "a.parquet", b"")
