"""Lists of tags and numbers, and lists without labels."""

import pytest

from tests.support.opening import images_of, offered, opened
from tests.support.runs import prepared, write_images
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, Unsettled, known_labels, open_data
from vit2d.models import InputError
from vit2d.models.parallel import World


@pytest.fixture
def read(tmp_path):
    write_images(tmp_path, {"my pets": 3})

    def read(kind, text, **settings):
        (tmp_path / "train.csv").write_text(text.format(*(f"my pets/{n}.png" for n in range(3))))
        fields = Fields.of(kind)
        splits = open_data(DataConfig(source="list", root=tmp_path, val_fraction=0, **settings), World(), fields)
        assert [splits.train[n]["image"].name for n in range(len(splits.train))] == ["0.png", "1.png", "2.png"]
        return splits.classes, [splits.train[n][field.key].tolist() for field in fields for n in range(3)]

    return read


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("{},\n{},cat;outdoor\n{},cat\n", {}),
        ("{}\n{},cat,outdoor\n{},cat\n", {}),
        ('file,tags,is_valid\n{},,True\n{},"cat, outdoor",False\n{},cat,True\n', {"columns": {"split": "none"}}),
        ("Photos of 2024\nfile;labels\n{};\n{};outdoor;cat\n{};cat;\n", {}),
        ("tags\tfile\n\t{}\ncat|outdoor\t{}\ncat\t{}\n", {}),
        (""",image,tags\n0,{},[]\n1,{},"['cat', 'outdoor']"\n2,{},['cat']\n""", {}),
        ("image,tags\n{},\n{},cat outdoor\n{},cat\n", {"tag_separator": " "}),
        ("""f,tags\n{},set()\n{},"{{'cat', 'outdoor'}}"\n{},[np.str_('cat')]\n""", {}),
        ('f,tags\n{},character(0)\n{},"c(""cat"", ""outdoor"")"\n{},cat\n', {}),
        ("file,cat,outdoor\n{},0,0\n{},1,1\n{},1,0\n", {}),
        (",file,cat,outdoor\n0,{},0.0,FALSE\n1,{},1.0,TRUE\n2,{},1.0,FALSE\n", {}),
        ("file,patient,cat,outdoor\n{},p1,0,0\n{},p2,1,1\n{},p3,1,0\n", {"group": "patient"}),
        ("file,cat,outdoor\n{},,\n{},1,1\n{},1\n", {}),
        ("file,outdoor,blurred,cat\n{},0,1,0\n{},1,0,1\n{},0,0,1\n", {"columns": {"label": ["cat", "outdoor"]}}),
        ("file,tags\n{},\n{},0;1\n{},0\n", {"classes": ["cat", "outdoor"]}),
    ],
)
def test_tags_as_people_save_them(read, text, settings):
    assert read("tags", text, **settings) == (["cat", "outdoor"], [[0, 0], [1, 1], [1, 0]])


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("file,x,y\n{},1.5,-2\n{},1e3,0\n{},.25,7\n", {}),
        ("file;x;y\n{};1,5;-2\n{};1000;0\n{};0,25;7\n", {}),
        (
            ",file,patient_id,x,split,y\n0,{},7,1.5,train,-2\n1,{},8,1000,train,0\n2,{},9,0.25,train,7.0\n",
            {"group": "patient_id"},
        ),
        ('"file","x","y"\n"1","{}",1.5,-2\n"2","{}",1000,0\n"3","{}",0.25,7\n', {}),
        ("#,file,x,y\n1,{},1.5,-2\n2,{},1000,0\n3,{},0.25,7\n", {}),
        ("0,{},1.5,-2\n1,{},1000,0\n2,{},0.25,7\n", {"classes": ["x", "y"]}),
        ("y,width,x,file\n-2,8,1.5,{}\n0,8,1000,{}\n7,8,0.25,{}\n", {"columns": {"label": ["x", "y"]}}),
    ],
)
def test_numbers_as_people_save_them(read, text, settings):
    if not settings.keys() & {"classes", "columns"}:
        with pytest.raises(Unsettled, match="several columns could hold the numbers") as refusal:
            read("numbers", text, **settings)
        settings = settings | refusal.value.choices[0]
    assert read("numbers", text, **settings) == (["x", "y"], [[1.5, -2], [1000, 0], [0.25, 7]])


@pytest.mark.parametrize("text", ["{}\n{}\n{}\n", "path\n{}\n{}\n{}\n", "{},a\n{},\n{},b\n"])
def test_a_list_needs_no_labels_for_a_task_without(read, text):
    assert read("none", text)[0] == []


def test_a_class_column_by_name(read):
    text = "mask,image,dx,sex\nm0.png,{},nv,f\nm1.png,{},mel,m\nm2.png,{},nv,m\n"
    assert read("class", text, columns={"path": "image", "label": "dx"}) == (["mel", "nv"], [1, 0, 1])


def test_a_label_that_starts_like_a_comment_is_kept_in_quotes_or_pointed_out(read, tmp_path):
    assert read("class", '"#f00",{0}\nblue,{1}\n#green,{1}\nblue,{2}\n') == (["#f00", "blue"], [0, 1, 1])
    splits = open_data(DataConfig(source="list", root=tmp_path), World(), Fields.of("class"))
    assert "passed over as comments: line 3" in splits.notes[0]


def test_a_comma_in_one_label_does_not_become_the_separator(read):
    assert read("class", "cat;{}\ndog, big;{}\ncat;{}\n") == (["cat", "dog, big"], [0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("tags", "f,tags\n{},a\n{},a b\n{},b\n", r"train.csv, 'a b' could be one tag or several"),
        ("tags", 'f,tags\n{},a;b\n{},"a,b"\n{},b\n', "has both ';' and ','"),
        ("tags", "f,a,b\n{},0,1\n{},-1,0\n{},1,1\n", r"train.csv:3: a is '-1', and should be 0 or 1"),
        ("tags", "f,a,b\n{},0,1\n{},1,\n{},1,1\n", r"train.csv:3: b is '', and should be 0 or 1"),
        ("tags", "f,a,b\n{},0,1\n{},2,0\n{},1,1\n", "a holds '2', and not only 0 and 1"),
        ("tags", "f,a,b\n{},0,1\n{},NA,0\n{},1.00E+00,1\n", 'tag_values: {na: "unknown"}'),
        ("tags", "f,tags\n{},a;b\n{},NaN\n{},b\n", r"train.csv:3: 'NaN' could mean no tags or unknown"),
        ("tags", "f,kind,place\n{},a,b\n{},a,c\n{},b,c\n", "several columns could hold the tags"),
        ("tags", 'f,tags\n{},"[1, 0, 0]"\n{},"[0, 1, 1]"\n', "look like a 0 or 1 for each tag"),
        ("tags", "{0},cat\n{1},sea\n{0},sea;cat\n", "train.csv:3: this file has other tags in line 1"),
        ("numbers", "f;price\n{};900\n{};1.037\n{};2.500\n", r"'1.037' could mark decimals or thousands"),
        ("numbers", "f,age\n{},1\n{},NA\n{},3\n", r"train.csv:3: age is 'NA'"),
        ("numbers", "f;age;kg\n{};1;1 250,75\n{};2;9,5\n{};3;2 100\n", r"several columns .*\(age, kg\)"),
        ("class", "f,kind\n{},1,a\n{},2,b\n{},3,a\n", "one title fewer"),
        ("class", 'f,label,note\n{},a,"two\nlines"\n\n# comment\n{},,x\n', "train.csv:6: this row has no label"),
        ("numbers", "f,age\n{},1\n{},\n{},3\n", r"train.csv:3: this row has no label: age is empty"),
        ("numbers", "f,kg\n{},1\n{},2,5\n{},3\n", r"train.csv:3: this row has more than 2 cells"),
        ("numbers", "f;price\n{};1,200\n{};950\n{};2,500\n", r"'1,200' could mark decimals or thousands"),
        ("numbers", "f,a,b\n{},x,y\n{},x,y\n{},x,y\n", "no column of numbers"),
    ],
)
def test_mistakes_and_doubts_are_named(read, kind, text, message):
    with pytest.raises(InputError, match=message):
        read(kind, text)


def test_a_column_of_flags_divides_the_list(tmp_path):
    write_images(tmp_path, {"pets": 3})
    (tmp_path / "train.csv").write_text(
        "file,kind,is_valid\npets/0.png,a,False\npets/1.png,a,True\npets/2.png,b,False\n"
    )
    splits = opened(source="list", root=tmp_path)
    assert [[image.name for image in images_of(one)] for one in (splits.train, splits.val)] == [
        ["0.png", "2.png"],
        ["1.png"],
    ]


@pytest.mark.parametrize("cell", ["{}.png", "{}", "set/images_00{}/images/0.png"])
def test_files_that_lie_elsewhere_are_found_or_proposed(tmp_path, cell):
    root = write_images(tmp_path / "set", {"images_000/images": 1, "images_001/images": 2})
    if "/" not in cell:
        (root / "images_001/images/0.png").unlink()
    (root / "train.csv").write_text(f"file,kind\n{cell.format(0)},a\n{cell.format(1)},b\n")
    settings = {"source": "list", "root": root, "val_fraction": 0}
    (choice,) = [{}] if "/" in cell else offered(**settings)
    images = images_of(opened(**settings | choice).train)
    assert [image.parent.parent.name for image in images] == ["images_000", "images_001"]


def test_a_row_for_each_object_gives_tags_and_no_classes(read, tmp_path):
    text = "file,kind\n{0},cat\n{1},dog\n{0},dog\n{2},cat\n{1},dog\n{2},dog\n"
    assert read("tags", text) == (["cat", "dog"], [[1, 1], [0, 1], [1, 1]])
    with pytest.raises(InputError, match="gives 2 files several classes"):
        prepared(tmp_path / "run", data={"source": "list", "root": tmp_path, "val_fraction": 0})


@pytest.mark.parametrize(("kind", "labels"), [("class", [0, 1]), ("numbers", [[5], [7]])])
def test_rows_without_a_label_can_be_passed_over(tmp_path, kind, labels):
    write_images(tmp_path, {"pets": 3})
    (tmp_path / "all.csv").write_text("file,kg\npets/0.png,5\npets/1.png,\npets/2.png,7\n")
    settings = {"source": "list", "root": tmp_path, "val_fraction": 0}
    for _ in range(2):
        settings |= offered(kind, **settings)[0]
    splits = opened(kind, **settings)
    assert [image.name for image in images_of(splits.train)] == ["0.png", "2.png"]
    assert known_labels(splits.train).tolist() == labels
