import pytest
from object_files import LAYOUTS, TRUTH, contents, export, read_objects, voc_text, write, write_image

TEXT = voc_text("a.jpg", *TRUTH["train"]["a.jpg"])


@pytest.fixture
def root(tmp_path):
    return export(tmp_path, **LAYOUTS["voc"]) / "VOCdevkit/VOC2007"


def read(root, text):
    write(root / "Annotations/a.xml", text)
    return read_objects(root)


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("a.jpg", "c.jpg"),  # the pair was renamed
        TEXT.replace("a.jpg", "C:\\photos\\a"),
        TEXT.replace("<filename>a.jpg</filename>", ""),
        TEXT.replace(">64<", ">0<").replace(">48<", "><"),
        TEXT.replace("xmin", "XMin").replace(">cat<", ">\n  cat\n<"),
        TEXT.replace("<bndbox>", "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"),
        TEXT.replace("<annotation>", '<annotation xmlns="urn:tool"><!-- checked -->'),
        '\n<?xml version="1.0"?><!DOCTYPE annotation>' + TEXT,
    ],
)
def test_what_tools_write(text, root):
    assert contents(read(root, text)) == TRUTH


def test_an_xml_file_with_another_name_goes_by_its_filename(tmp_path):
    export(tmp_path, **LAYOUTS["voc, Roboflow"])
    (tmp_path / "train/a.xml").rename(tmp_path / "train/0001.xml")
    assert contents(read_objects(tmp_path)) == TRUTH


@pytest.mark.parametrize("encoding", ["iso-8859-1", "utf-16", "utf8", "gb2312"])
def test_xml_is_read_in_the_encoding_that_it_declares(encoding, root):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + TEXT.replace("cat", "café")
    (root / "Annotations/a.xml").write_text(text, encoding)
    assert "café" in read_objects(root).classes


def test_difficult(root):
    text = TEXT.replace("cat</name>", "cat</name><difficult>1</difficult>")
    assert read(root, text).annotations.objects(0).difficult.tolist() == [True, False]


def test_spellings_of_a_class_are_one(root, caplog):
    assert read(root, TEXT.replace("dog", "Dog")).classes == ("Dog", "cat", "traffic light")
    assert "one class" in caplog.text


def test_cvats_turned_box(root):
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    dataset = read(root, voc_text("a.jpg", (64, 48), [("cat", 4, 6, 20, 30)], turn))
    assert contents(dataset)["train"]["a.jpg"][1] == [("cat", 0, 10, 24, 26)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("10.5", "ten"), "its xmin is 'ten'"),
        (TEXT.replace("<ymax>40.75</ymax>", ""), "its ymax is missing"),
        (TEXT.replace("dog", ""), "it has no class name"),
    ],
)
def test_an_odd_object_is_left_out_by_name(text, message, root, caplog):
    assert contents(read(root, text))["train"]["a.jpg"][1] == TRUTH["train"]["a.jpg"][1][:1]
    assert f"a.xml, object 2: {message}" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:-20], "it is not valid XML"),
        ("<annotation>" * 100_000, "it is not valid XML"),
        ('<?xml version="1.0" encoding="none"?>' + TEXT, "it is not valid XML"),
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + TEXT.replace("cat", "&x;"), "it declares an XML entity"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "c.xml">]>' + TEXT.replace("cat", "&x;"), "it declares an XML entity"),
    ],
    ids=range(5),
)
def test_the_image_of_an_unreadable_file_is_not_taken_for_empty(text, message, root, caplog):
    assert list(contents(read(root, text))["train"]) == ["b café.v2.jpg", "empty.png"]
    assert f"a.xml: {message}" in caplog.text


def test_a_copy_of_an_xml_file_does_not_replace_it(root, caplog):
    write(root / "Annotations/a - Copy.xml", TEXT.replace("cat", "dog"))
    assert contents(read_objects(root)) == TRUTH
    assert "a - Copy.xml: another file describes" in caplog.text


def test_what_lacks_its_other_half_is_announced(root, caplog):
    (root / "Annotations/empty.xml").unlink()
    write(root / "Annotations/gone.xml", TEXT.replace("a.jpg", "gone.jpg"))
    write_image(root / "JPEGImages/new.jpg", (8, 8))
    write_image(root / "JPEGImages/unlisted.jpg", (64, 48))
    write(root / "Annotations/unlisted.xml", TEXT)
    write(root / "ImageSets/Main/val.txt", "c\ntypo\n")
    assert contents(read_objects(root)) == TRUTH
    assert all(name in caplog.text for name in ("empty.png", "gone.xml", "new.jpg", "unlisted.jpg", "typo"))


def test_trainval_does_not_leak_into_val(root):
    (root / "ImageSets/Main/train.txt").unlink()
    assert contents(read_objects(root)) == TRUTH
