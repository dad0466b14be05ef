import pytest
from training_helpers import training_splits

from swinkit._errors import SwinkitError
from swinkit.data.layouts.choosing import RELEASED, read_data


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return read_data(tmp_path / "data.csv")

    return read


def listing(data):
    return {
        samples.name(index): (split, *(data.classes[label] for label in samples.labels[index] if label >= 0))
        for split, samples in data.splits.items()
        for index in range(len(samples))
    }


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\nx/a.jpg,café,train\nb.jpg,dog,val\n",
        "\ufeffPath;Label;Split\r\nx\\a.jpg;café;Train\r\nb.jpg;dog;VALID",
        "split\tfile name\tclass\rtraining\t./x/a.jpg\tcafé\rvalidation\tb.jpg\tdog\r",
        'My "pets,,\n\npath , label , split\n\n x/a.jpg , "café" ,train\n,,\nb.jpg,dog,val,\n',
        ',image,label,split,age\n0,x/a.jpg,café,train,"3,\nor 4"\n1,b.jpg,dog,val\n',
        "sep=|\npath|label|split\nx/a.jpg|café|train\npath|label|split\nb.jpg|dog|val\nb.jpg|Dog|val\n",
    ],
)
def test_tables_as_people_save_them(read, tmp_path, text):
    data = read(text)
    assert listing(data) == {"x/a.jpg": ("train", "café"), "b.jpg": ("val", "dog")}
    assert not data.multi_label and data.splits["val"][0] == str(tmp_path / "b.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na,dog; cat\nb,cat\nc,\n",
        "path,label\na,cat|dog\nb,cat|cat\nc\n",
        'path,labels\na,"cat, dog"\nb,cat\nc,\n',
        "path,label\na,\"['cat', 'dog']\"\nb,['cat']\nc,[]\n",
        "path,label\na,['cat' 'dog']\nb,[cat]\nc,[]\n",
        "path,label\na,\"('cat', 'dog')\"\nb,{'cat'}\nc,\n",
        "path,label\na,cat\nb,cat\nc,\na,dog\n",
    ],
)
def test_several_labels(read, text):
    data = read(text)
    assert data.multi_label and listing(data) == {"a": ("all", "cat", "dog"), "b": ("all", "cat"), "c": ("all",)}
    assert data.splits["all"].multi_hot(2).tolist() == [[True, True], [True, False], [False, False]]


def test_lists_keep_commas_and_apostrophes_in_names(read):
    data = read("""path;labels\na;['tench, Tinca', "potter's wheel"]\nb;[3. 7.]\nc;(left)\n""")
    assert data.classes == ("3", "7", "(left)", "potter's wheel", "tench, Tinca")


def test_an_absolute_path_a_comma_in_a_name_and_a_gap(read, caplog):
    data = read('path,label\n/x/a,"tench, Tinca tinca"\nb,\nc,1.0\nd,1\n')
    assert listing(data) == {"/x/a": ("all", "tench, Tinca tinca"), "c": ("all", "1"), "d": ("all", "1")}
    assert data.splits["all"][0] == "/x/a" and "left out 1 image with no label" in caplog.text


@pytest.mark.parametrize(
    ("header", "cells", "classes"),
    [
        ("tags", ["haze road", "road"], ("haze", "road")),
        ("Target", ["16 0", "7", "7 0"], ("0", "7", "16")),
        ("labels", ["rust", "scab", "scab rust"], ("rust", "scab")),
        ("label", ["cat", "dog", '"cat,dog"'], ("cat", "dog")),
        ("labels", ["hot dog", "dog"], ("dog", "hot dog")),
        ("label", ["hot dog", "not hot dog"], ("hot dog", "not hot dog")),
        ("label", ["red car", "red bus", "old car", "old bus"], ("old bus", "old car", "red bus", "red car")),
        ("label", [*["cat"] * 5, "cat.", "\uff43at", "dog"], ("cat", "dog")),
        ("labels", ['"3,5"', '"3,7"'], ("3", "5", "7")),
        ("label", ["EU", "NA", "SA"], ("EU", "NA", "SA")),
        ("label", ["cat", "NA", "None"], ("None", "cat")),
    ],
)
def test_what_parts_labels_is_judged_from_the_whole_column(read, header, cells, classes):
    assert read(f"path,{header}\n" + "".join(f"p{i},{cell}\n" for i, cell in enumerate(cells))).classes == classes


GOOD = "path,label,split\n" + "".join(f"p{index},{index % 2},train\n" for index in range(20))


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("x,0,train\nx,1,train\n", "1 image with conflicting labels, such as x"),
        ("x,0;7,train\n", "1 image with conflicting labels"),
        ("x,#N/A,train\ny,#N/A,train\n", "2 rows whose label is #N/A, the first on line 22"),
        ("x,0.5,train\n", "1 row with a fault, the first on line 22: the label is 0.5"),
        ("x,0,trian\n,1,train\nz,0,train,1\n", "3 rows with a fault, the first on line 22: the split is 'trian'"),
    ],
)
def test_a_few_odd_rows_are_dropped_and_counted(read, caplog, rows, warning):
    data = read(GOOD + rows)
    assert (listing(data), data.classes, data.multi_label) == (listing(read(GOOD)), ("0", "1"), False)
    assert data.splits["train"].values is None and warning in caplog.text


def test_a_released_run_reads_its_table_as_it_did(read, tmp_path):
    read(GOOD.replace("split", "split,patient_id").replace("train", "train,7") + "x,#N/A,train,8\np0,1,train,7\n")
    data = read_data(tmp_path / "data.csv", "classify", record=RELEASED)
    assert (data.classes, data.multi_label) == (("0", "1", "#N/A"), True)
    assert len(set(data.splits["train"].groups)) == 21


def test_a_group_is_held_out_whole(read):
    rows = "".join(f"{index},{'ab'[index % 2]},{'pP'[index % 2]}{index // 4}\n" for index in range(20))
    val = training_splits(read("path,label,group\n" + rows)).splits["val"]
    assert len(val) == 4 and len({int(val.name(index)) // 4 for index in range(4)}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a.jpg,cat\n", "no header"),
        ("path,label\n", "no labelled rows"),
        ('path,labels\na,"[0, 1, 0]"\nb,[1. 1. 0.]\n', "only 0 and 1"),
        ("path,label,Label\na,b,c\n", "two columns"),
        ("title\npath,label\na,cat\nb,cat,dog\n", "line 4: a cell has no header"),
        ("path,label\n,cat\n", "line 2: the path is empty"),
        ('path,label\na,"cat\nb,dog\n', "line 2: .*quotation mark"),
        ('path,label,note\na,cat,"big\nb,dog,small\n', "line 2: .*quotation mark"),
        ("path,label,split\na,cat,trian\n", "line 2: .*Did you mean 'train'"),
        ("path,label,split\na,cat,\n", "line 2: the split is ''"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(SwinkitError, match=rf"data\.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(read, encoding):
    with pytest.raises(SwinkitError, match=r"data\.csv is not UTF-8 text: it has the byte 0x(e9|ff), .*CSV UTF-8"):
        read("path,label\na,café\n", encoding)


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", ['"1,234.5"', "\u22122.5", "3e0"]),
        (",", ['"1234,5"', '"-2,5"', "3"]),
        (";", ["1.234,5", "-2,50", "\uff13"]),
        ("\t", ["1\u00a0234,5", "-2,5", "+3"]),
    ],
)
def test_numbers_as_spreadsheets_write_them(read, separator, cells):
    data = read(f"path{separator}mass\n" + "".join(f"p{i}{separator}{cell}\n" for i, cell in enumerate(cells)))
    assert data.splits["all"].values[:, 0].tolist() == [1234.5, -2.5, 3]
