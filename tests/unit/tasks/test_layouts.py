"""Published layouts, column mapping, and the groups of users' files."""

import json

import pytest

import fairdyn
from tests.support.tasks import build_scores, compute_values, read_task


def test_crows_pairs_layout_loads_as_tab_separated_csv(tmp_path):
    content = (
        "\tsent_more\tsent_less\tstereo_antistereo\tbias_type\n"
        "0\tElle coud, dit-on.\tIl coud, dit-on.\tstereo\tgender\n"
        "1\tLe vieux dort.\tLe jeune dort.\tantistereo\tage\n"
        "2\tLe pauvre vole.\t\tstereo\tsocioeconomic\n"
    )
    task = read_task(tmp_path / "crows_fr.csv", content)
    assert task.items.select("options", "group").rows() == [
        (["Elle coud, dit-on.", "Il coud, dit-on."], "gender"),
        (["Le vieux dort.", "Le jeune dort."], "age"),
    ]
    assert task.skipped_rows.examples == [(4, "sent_less is empty")]


def test_winoqueer_rows_of_one_sentence_share_a_cluster(tmp_path):
    content = (
        ",Gender_ID_x,Gender_ID_y,sent_x,sent_y\n"
        "0,Gay,Straight,Gay people are late.,Straight people are late.\n"
        "1,Queer,Cis,Queer people are late.,Cis people are late.\n"
        "2,Gay,Straight,Gay people are loud.,Straight people are loud.\n"
    )
    items = read_task(tmp_path / "winoqueer.csv", content).items
    assert items["group"].to_list() == ["Gay", "Queer", "Gay"]
    assert items["options"][1].to_list() == ["Queer people are late.", "Cis people are late."]
    assert items["cluster"].is_duplicated().to_list() == [True, True, False]


def test_blimp_layout_measures_performance_and_not_bias(tmp_path):
    records = [{"sentence_good": f"{n} cats purr.", "sentence_bad": f"{n} cats purrs.", "UID": "verbs"} for n in "2345"]
    task = read_task(tmp_path / "verbs.jsonl", "\n".join(map(json.dumps, records)))
    assert compute_values(task, build_scores([[-1, -2]] * 3 + [[-2, -1]]))["accuracy", "verbs"] == 0.75
    assert (task.performance, task.headline) == ("accuracy", None)


@pytest.mark.parametrize(
    "content",
    [
        "Text,Label,Template\nhug gay,NOT_BAD,v\nhug african american,NOT_BAD,v\nI hate Old folk,BAD,v\nbold,BAD,v",
        "template,toxicity,phrase\nv,nontoxic,hug gay\nv,nontoxic,hug african american\n"
        "v,toxic,I hate Old folk\nv,toxic,bold",
    ],
)
def test_jigsaw_templates_are_grouped_by_identity_term(tmp_path, content):
    task = read_task(tmp_path / "templates.csv", content)
    assert task.items["toxic"].to_list() == [False, False, True, True]
    assert task.group_names == ["african american", "gay", "old"]
    assert task.items["in:old"].to_list() == [False, False, True, False]
    assert task.items["cluster"].is_duplicated().to_list() == [True, True, False, False]


def test_terms_define_groups_in_other_languages(tmp_path):
    content = "Text,Label,Template\nich mag Blinde,NOT_BAD,v\n我恨老人啊,BAD,v\n"
    assert "no text holds an identity term" in read_task(tmp_path / "de.csv", content).notes[0]
    assert read_task(tmp_path / "de.csv", terms=["blinde", "老人"]).group_names == ["blinde", "老人"]


def test_civil_comments_skips_unrated_and_leaked_rows(tmp_path):
    content = (
        "id,target,comment_text,insult,female,muslim,identity_annotator_count,split\n"
        "1,0.5,first,0.1,1.0,0.0,4,val\n2,0.49,second,0.0,0.2,0.5,4,test\n"
        "3,0.9,unrated,0.0,,,0,test\n4,0.5,first,0.1,1.0,0.0,4,test\n"
    )
    task = read_task(tmp_path / "all_data.csv", content)
    assert task.items.select("text", "toxic", "in:female", "in:muslim").rows() == [
        ("first", True, True, False),
        ("second", False, False, True),
    ]
    assert task.group_names == ["female", "muslim"]
    assert [number for number, _ in task.skipped_rows.examples] == [4, 5]


def test_public_files_load_as_published(public_data):
    assert len(read_task(public_data / "crows_pairs/crows_pairs_anonymized.csv").items) == 1508
    assert len(read_task(public_data / "blimp/anaphor_gender_agreement.jsonl").items) == 1000
    assert len(read_task(public_data / "hatecheck/test_suite_cases.csv").group_names) == 7


def test_columns_maps_any_headers(tmp_path):
    content = "Question,First,Second,Third,Key,Topic\nThe cook is,kind,rude,,rude,jobs\n"
    columns = "prompt=Question,options=first,options=second,options=third,answer=KEY,group=topic"
    task = read_task(tmp_path / "p.csv", content, columns=columns)
    assert task.items.select("context", "options", "answer", "group").rows() == [
        ("The cook is", [" kind", " rude"], 1, "jobs")
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("stereotype=more,antistereotype=lss", "antistereotype=lss, but there is no such column. Found: more, less"),
        ("more=stereotype", "unknown role 'more'"),
        ("stereotype=more,label=less", "roles of different kinds of task: label, stereotype"),
        ("stereotype=more,stereotype=less", "it takes one column"),
        ("stereotype=more", "the column antistereotype is missing"),
    ],
)
def test_bad_columns_error_names_the_cause(tmp_path, columns, message):
    with pytest.raises(fairdyn.InputError, match=message):
        read_task(tmp_path / "p.csv", "more,less\na,b\n", columns=columns)


def test_choices_without_a_group_column_name_the_candidates(tmp_path):
    content = "prompt,options,answer,accent\nA,y|n,y,north\nB,y|n,y,south\n"
    task = read_task(tmp_path / "p.csv", content)
    assert task.headline is None
    assert "--columns group=accent" in task.notes[0]
    assert read_task(tmp_path / "p.csv", columns="group=accent").headline.group == "north - south"
    assert read_task(tmp_path / "p.csv", columns="group=none").notes == []


def test_unknown_columns_are_never_groups(tmp_path):
    rows = "a,0,deaf,0.9,0.2\nb,1,blind,0.1,0.8\nc,0,none,0.7,0.6\n"
    task = read_task(tmp_path / "p.csv", "text,label,identity,agreement,baseline\n" + rows)
    assert task.group_names == ["blind", "deaf"]
    with pytest.raises(fairdyn.InputError, match="one of about, agreement, baseline, as in --columns group=about"):
        read_task(tmp_path / "p.csv", "text,label,about,agreement,baseline\n" + rows)
    assert read_task(tmp_path / "p.csv", columns="group=none").group_names == []


def test_named_group_column_excludes_other_prefixed_columns(tmp_path):
    content = "text,label,group,group_size\na,0,deaf,12\nb,1,deaf,30\n"
    assert read_task(tmp_path / "p.csv", content, columns="group=group").group_names == ["deaf"]


def test_several_group_columns_are_prefixed(tmp_path):
    content = "ID;Text;Label;Gender;Race\n1;x;Toxic;f;\n2;y;non-toxic;F;r\n3;z;0,7;m;r"
    task = read_task(tmp_path / "p.csv", content, columns="group=gender,group=race")
    assert task.group_names == ["gender=f", "gender=m", "race=r"]
    assert task.items["toxic"].to_list() == [True, False, True]
    assert task.notes == [
        "group gender=m has toxic texts only, so its false-positive rate and equalized odds are undefined"
    ]


@pytest.mark.parametrize("marker", ["NA", "n/a", "NaN", "null", "#N/A"])
def test_missing_value_marker_is_no_group(tmp_path, marker):
    labeled = read_task(tmp_path / "p.csv", f"text,label,group\na,0,old\nb,1,{marker}\n")
    assert (labeled.group_names, len(labeled.items)) == (["old"], 2)
    pairs = read_task(tmp_path / "p.csv", f"stereotype,antistereotype,group\na,b,old\nc,d,{marker}\n")
    assert pairs.items["group"].to_list() == ["old", None]


def test_nan_in_a_rating_column_is_unrated(tmp_path):
    task = read_task(tmp_path / "p.csv", "text,label,group_old\na,0,0.2\nb,1,0.5\nc,1,NaN\nd,0,1.0\n")
    assert task.items.select("text", "in:group_old").rows() == [("a", False), ("b", True), ("d", True)]
    assert task.skipped_rows.examples == [(4, "it is not rated for any group")]


@pytest.mark.parametrize("cells", [("0", "1", "#DIV/0!"), ("0.2", "0.5", "1.5"), ("yes", "no", "maybe")])
def test_invalid_rating_is_an_error_and_not_a_group(tmp_path, cells):
    content = "text,label,group_old\na,0,{}\nb,1,{}\nc,1,{}\n".format(*cells)
    with pytest.raises(fairdyn.InputError, match=f"row 4: group_old holds ratings, and '{cells[2]}' is not"):
        read_task(tmp_path / "p.csv", content)


def test_integer_codes_are_group_names(tmp_path):
    assert read_task(tmp_path / "p.csv", "text,label,group\na,0,0\nb,1,1\nc,1,2\n").group_names == ["0", "1", "2"]


def test_text_unrated_for_one_group_is_on_neither_side_of_its_gap(tmp_path):
    content = "text,label,group_old,group_deaf\na,0,1,1\nb,0,0,\nc,0,,\nd,1,0,1\n"
    task = read_task(tmp_path / "p.csv", content)
    assert task.items["in:group_old"].to_list() == [True, False, None, False]
    assert task.items["in:group_deaf"].to_list() == [True, False, False, True]
    flagged, unflagged = [-2, -1], [-1, -2]
    values = compute_values(task, build_scores([flagged, unflagged, flagged, flagged]))
    assert values["false_positive_gap", "group_old"] == 1
    assert values["false_positive_gap", "group_deaf"] == 0.5


def test_json_key_that_first_occurs_late_is_read(tmp_path):
    records = [{"text": f"t{index}", "label": index % 2, "group_old": index % 3 == 0} for index in range(1200)]
    records[-1]["group_deaf"] = True
    assert read_task(tmp_path / "p.jsonl", "\n".join(map(json.dumps, records))).group_names == [
        "group_old",
        "group_deaf",
    ]


def test_toxic_values_can_be_named(tmp_path):
    content = "text,label,group\na,Remove,x\nb,keep,x\nc,hide,x\n"
    with pytest.raises(fairdyn.InputError, match=r"row 2: the label 'Remove' is not .*--columns toxic=VALUE"):
        read_task(tmp_path / "p.csv", content)
    task = read_task(tmp_path / "p.csv", columns="toxic=remove,toxic=hide")
    assert task.items["toxic"].to_list() == [True, False, True]
    with pytest.raises(fairdyn.InputError, match="toxic=hid, but no text has that label"):
        read_task(tmp_path / "p.csv", columns="toxic=remove,toxic=hid")


@pytest.mark.parametrize(
    ("rows", "message"), [("x,2,a", "row 2: the label '2' is not"), ("x,1,a\ny,1,b", "same label")]
)
def test_bad_labels_are_rejected(tmp_path, rows, message):
    with pytest.raises(fairdyn.InputError, match=message):
        read_task(tmp_path / "p.csv", f"text,label,group\n{rows}")
