"""Lists of tags and numbers, and lists without labels."""

import pytest

from tests.support.runs import write_images
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, open_data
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
        ('file,tags,is_valid\n{},,True\n{},"cat, outdoor",False\n{},cat,True\n', {}),
        ("Photos of 2024\nfile;labels\n{};\n{};outdoor;cat\n{};cat;\n", {}),
        ("tags\tfile\n\t{}\ncat|outdoor\t{}\ncat\t{}\n", {}),
        (""",image,tags\n0,{},[]\n1,{},"['cat', 'outdoor']"\n2,{},['cat']\n""", {}),
        ("image,tags\n{},\n{},cat outdoor\n{},cat\n", {"tag_separator": " "}),
        ("""f,tags\n{},set()\n{},"{{'cat', 'outdoor'}}"\n{},[np.str_('cat')]\n""", {}),
        ('f,tags\n{},character(0)\n{},"c(""cat"", ""outdoor"")"\n{},cat\n', {}),
        ("file,cat,outdoor\n{},0,0\n{},1,1\n{},1,0\n", {}),
        (",file,patient,cat,outdoor\n0,{},p1,0.0,FALSE\n1,{},p2,1.0,TRUE\n2,{},p3,1.0,FALSE\n", {}),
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
        (",file,patient_id,x,split,y\n0,{},7,1.5,train,-2\n1,{},8,1000,train,0\n2,{},9,0.25,train,7.0\n", {}),
        ('"file","x","y"\n"1","{}",1.5,-2\n"2","{}",1000,0\n"3","{}",0.25,7\n', {}),
        ("#,file,x,y\n1,{},1.5,-2\n2,{},1000,0\n3,{},0.25,7\n", {}),
        ("0,{},1.5,-2\n1,{},1000,0\n2,{},0.25,7\n", {"classes": ["x", "y"]}),
        ("y,width,x,file\n-2,8,1.5,{}\n0,8,1000,{}\n7,8,0.25,{}\n", {"columns": {"label": ["x", "y"]}}),
    ],
)
def test_numbers_as_people_save_them(read, text, settings):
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
        ("tags", "f,tags\n{},a\n{},a b\n{},b\n", r"train.csv:3: 'a b' could be one tag or several"),
        ("tags", 'f,tags\n{},a;b\n{},"a,b"\n{},b\n', "has both ';' and ','"),
        ("tags", "f,a,b\n{},0,1\n{},-1,0\n{},1,1\n", r"train.csv:3: a is '-1', and should be 0 or 1"),
        ("tags", "f,a,b\n{},0,1\n{},1,\n{},1,1\n", r"train.csv:3: b is '', and should be 0 or 1"),
        ("tags", "f,tags\n{},a;b\n{},NaN\n{},b\n", r"train.csv:3: 'NaN' could mean no tags or unknown"),
        ("tags", "f,kind,place\n{},a,b\n{},a,c\n{},b,c\n", "several columns could hold the tags"),
        ("tags", 'f,tags\n{},"[1, 0, 0]"\n{},"[0, 1, 1]"\n', "look like a 0 or 1 for each tag"),
        ("tags", "{0},cat\n{1},sea\n{0},sea\n", "train.csv:3: this file has other tags in line 1"),
        ("numbers", "f;price\n{};900\n{};1.037\n{};2.500\n", r"'1.037' could mark decimals or thousands"),
        ("numbers", "f,age,size\n{},1,2\n{},NA,3\n{},3,4\n", r"train.csv:3: age is 'NA'"),
        ("numbers", "f,age\n{},1\n{},\n{},3\n", r"train.csv:3: age is empty"),
        ("numbers", "f,kg\n{},1\n{},2,5\n{},3\n", r"train.csv:3: this row has more than 2 cells"),
        ("numbers", "f;price\n{};1,200\n{};950\n{};2,500\n", r"'1,200' could mark decimals or thousands"),
        ("numbers", "f,a,b\n{},x,y\n{},x,y\n{},x,y\n", "no column of numbers"),
    ],
)
def test_mistakes_and_doubts_are_named(read, kind, text, message):
    with pytest.raises(InputError, match=message):
        read(kind, text)
