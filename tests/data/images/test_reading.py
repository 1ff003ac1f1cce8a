"""Images as people have them: in zips, inside rows and tables, and at addresses."""

import base64
import json
import unicodedata

import pyarrow as pa
import pytest

from tests.data.reading.helpers import assistant, chat, jsonl, parquet, question, read, table, user, zipped
from tests.support.http_server import serving
from tests.support.pictures import data_url, picture
from tuneyard.common.addresses import AddressPolicy
from tuneyard.data.files import archive
from tuneyard.data.images import decoding
from tuneyard.data.images.store import decode, hash_of, images_of
from tuneyard.data.reading.validate import preview, write_sample
from tuneyard.spec.dataset import ReadOptions

RED, BLUE, GREEN = picture("red"), picture("blue", kind="JPEG"), picture("green")
FILES = {"images/red.png": RED, "images/blue.jpg": BLUE}
ASK = "Which colour?"


def image_part(data):
    width, height = decode(data).size
    return {"type": "image", "image": hash_of(data), "width": width, "height": height}


def shown(*pieces):
    return user([{"type": "text", "text": one} if type(one) is str else image_part(one) for one in pieces])


def asked(image, answer="red", **more):
    return {"image": image, "question": ASK, "answer": answer} | more


def with_files(records, files=FILES):
    return zipped({"rows.jsonl": jsonl(records)} | files)


def rows_of(data, **options):
    result = read(data, **options)
    assert result.report.usable, result.at("error")
    assert {image for row in result.rows for image in images_of(row)} == set(result.images)
    assert result.report.images == len(result.images)
    return result.rows


def parts(image):
    return chat(user([image, {"type": "text", "text": ASK}]), assistant("red"))


BASE64 = base64.b64encode(RED).decode()
ROW = chat(shown(RED, ASK), assistant("red"))
SAME_ROW = {
    "OpenAI": parts({"type": "image_url", "image_url": {"url": data_url(RED), "detail": "low"}}),
    "a path in a part": parts({"type": "image_url", "image_url": {"url": "images/red.png"}}),
    "Responses": parts({"type": "input_image", "image_url": data_url(RED, "jpeg")}),
    "Anthropic": parts({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
    "Gemini": parts({"inlineData": {"mimeType": "image/png", "data": BASE64}}),
    "Qwen": parts({"type": "image", "image": "file:///home/me/set/images/red.png"}),
    "TRL": parts({"type": "image", "text": None}) | {"images": ["images/red.png"]},
    "named twice": parts({"type": "image", "image": "images/red.png"}) | {"images": ["images/red.png"]},
    "Ollama": chat(user(ASK) | {"images": [BASE64]}, assistant("red")),
    "LLaMA-Factory": chat(user(f"<image>{ASK}"), assistant("red")) | {"images": ["images/red.png"]},
    "LLaVA": {
        "id": "7",
        "image": "red.png",
        "conversations": [{"from": "human", "value": f"<image>\n{ASK}"}, {"from": "gpt", "value": "red"}],
    },
    "Alpaca": {"instruction": ASK, "input": "", "output": "red", "images": "['images/red.png']"},
    "The Cauldron": {"images": [{"bytes": BASE64}], "texts": [{"user": ASK, "assistant": "red", "source": "x"}]},
    "a name beside its path": asked("images/red.png", file_name="red.png"),
    "wrapped base64": asked(base64.encodebytes(RED).decode()),
    "file_name": {"file_name": "images/red.png", "question": ASK, "answer": "red"},
    "an id": {"id": "red", "question": ASK, "answer": "red"},
    "a name beside the file": asked({"bytes": BASE64, "path": "x.png"}, file_name="other.png"),
}


@pytest.mark.parametrize("record", SAME_ROW.values(), ids=SAME_ROW)
def test_every_spelling_gives_the_same_row(record):
    assert rows_of(with_files([record])) == [ROW]


@pytest.mark.parametrize(
    "name",
    [
        *("images/red é.png", "./images/red é.png", "images\\red é.png", "Images/RED É.PNG", " red é.png", "red é"),
        *("C:\\Users\\Me\\set\\images\\red é.png", "set/images/red é.png", "images/red%20%C3%A9.png"),
    ],
)
def test_an_image_is_found_however_its_path_is_written(name):
    files = {"set/rows.csv": table([asked(name)]), unicodedata.normalize("NFD", "set\\images\\red é.png"): RED}
    assert rows_of(zipped(files | {"__MACOSX/set/images/._red é.png": b"\0\5", "set/Thumbs.db": b""})) == [ROW]


def test_a_name_is_never_taken_for_another_image():
    splits = {"train/1.png": RED, "test/1.png": BLUE, "test/2.png": BLUE}
    for name in ("train.csv", "train/metadata.csv"):
        result = read(zipped(splits | {name: table([asked("1.png"), asked("2.png"), asked("other/2.png")])}))
        assert (result.rows, [problem.line for problem in result.at("error")]) == ([ROW], [3, 4])
    assert "could be any of 'test/1.png', 'train/1.png'" in question(with_files([asked("1.png")], splits))
    assert read(with_files([asked("cats/1.png"), asked("dogs/1.png")], {"1.png": RED})).only("error").line == 2
    assert rows_of(with_files([asked("A.png")], {"a.png": BLUE, "A.png": RED, "A.jpg": BLUE})) == [ROW]
    both = zipped(splits | {f"{split}/metadata.csv": table([asked("1.png")]) for split in ("train", "test")})
    assert list(map(images_of, rows_of(both, files="*"))) == [[hash_of(BLUE)], [hash_of(RED)]]


def test_a_bad_image_is_named_by_its_row_and_costs_only_that(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 1000)
    files = FILES | {"cut.png": RED[:-30], "huge.png": picture(size=(50, 50))}
    names = ["gone.png", "cut.png", "huge.png", "", "data:image/png;base64,@@", "cut.png", "images/red.png"]
    result = read(with_files(map(asked, names), files))
    faults = [
        "'gone.png' is not in the zip",
        "'cut.png' is damaged",
        "50 × 50",
        "'image' is empty",
        "base64",
        "damaged",
    ]
    assert [(one.line, fault in one.message) for one, fault in zip(result.at("error"), faults, strict=True)] == [
        (line, True) for line in range(1, 7)
    ]
    assert (result.rows, result.report.complete) == ([ROW], True)


def test_several_images_keep_their_order_and_their_places():
    names = ["images/blue.jpg", "images/red.png"]
    turns = chat(user("A <image>"), assistant("Yes"), user("And\n<image>"), assistant("No"))
    expected = chat(shown("A ", BLUE), assistant("Yes"), shown("And", RED), assistant("No"))
    assert rows_of(with_files([turns | {"images": names}])) == [expected]
    for count in (0, 1, 3):
        error = read(with_files([turns | {"images": names}, turns | {"images": (names * 2)[:count]}])).only("error")
        assert f"has {count} image" in error.message
    both = [chat(shown(BLUE, RED, ASK), assistant("red"))]
    assert rows_of(with_files([asked("; ".join(names))])) == both
    rest = {"question": ASK, "answer": "red"}
    assert rows_of(with_files([{"image_1": names[0], "image_2": names[1], "image_3": None} | rest])) == both
    sides = with_files([{"front": names[0], "back": names[1]} | rest])
    assert "prompt={front} {back}" in question(sides)
    assert rows_of(sides, templates={"prompt": "{front} {back}{question}"}) == both
    assert rows_of(sides, columns={"images": "back"}) == [ROW]


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({"label": "red"}, chat(shown(RED), assistant("red"))),
        ({"caption": "Red."}, chat(shown(RED), assistant("Red."))),
        ({"text": "A red square."}, chat(shown(RED), assistant("A red square."))),
        ({"text": "Nice!", "label": "kind"}, chat(shown(RED, "Nice!"), assistant("kind"))),
        ({"prompt": ASK, "answer": "red", "shade": 2}, {"prompt": [shown(RED, ASK)], "answer": "red", "shade": 2}),
        (
            {"chosen": "a", "rejected": "b"},
            {"prompt": [shown(RED)], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        (
            {"chosen": [user(f"<image>{ASK}"), assistant("a")], "rejected": [user(f"<image>{ASK}"), assistant("b")]},
            {"prompt": [shown(RED, ASK)], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        (
            {"prompt": ASK, "completion": "a", "label": False},
            {"prompt": [shown(RED, ASK)], "completion": [assistant("a")], "label": False},
        ),
    ],
)
def test_each_method_takes_images(fields, row):
    assert rows_of(with_files([{"image": "red.png"} | fields])) == [row]


def test_text_stays_text():
    tagged, named = (
        chat(user("What does <image> do in SVG?"), assistant("It embeds.")),
        chat(user("Name?"), assistant("red.png")),
    )
    assert rows_of(with_files([tagged, {"prompt": "Name?", "completion": "red.png"}])) == [tagged, named]
    assert rows_of([tagged] * 1500 + [SAME_ROW["OpenAI"]])[-2:] == [tagged, ROW]
    assert "writes only text" in question(
        with_files([asked("red.png")]), templates={"completion": "{image}", "prompt": "{image}"}
    )
    forged = json.dumps(asked("red.png", question="\udb81 \udb80")) + "\n"
    assert "surrogate" in question(zipped(FILES | {"rows.jsonl": forged}))


def test_a_reward_sees_a_hash_in_place_of_base64():
    (row,) = rows_of([SAME_ROW["OpenAI"] | {"answer": "red"}], method="grpo", keep_original=True)
    assert row["_original"]["messages"][0]["content"][0]["image_url"]["url"] == hash_of(RED)
    (row,) = rows_of(with_files([asked("red.png")]), method="grpo", keep_original=True)
    assert row["_original"] == asked("red.png")


def test_a_folder_for_each_label():
    files = {"set/rouge é/1.png": RED, "set/rouge é/2.PNG": GREEN, "set/blue/1.jpg": BLUE}
    extras = {"set/README.md": "# Colours", "set/classes.txt": "blue", "__MACOSX/set/blue/._1.jpg": b"\0"}
    labelled = [(BLUE, "blue"), (RED, "rouge é"), (GREEN, "rouge é")]
    assert rows_of(zipped(files | extras)) == [chat(shown(image), assistant(label)) for image, label in labelled]
    first = rows_of(zipped(files), method="grpo", templates={"prompt": ASK})[0]
    assert first == {"prompt": [shown(BLUE, ASK)], "answer": "blue"}
    assert (
        "'set/cover.png' is not in a label's folder"
        in read(zipped(files | {"set/cover.png": RED})).only("error").message
    )
    assert "a folder for each label" in question(zipped(FILES))
    splits = zipped({name.replace("set", split): data for name, data in files.items() for split in ("test", "train")})
    assert "such as 'train'" in question(splits)
    assert len(rows_of(splits, files="train")) == 3


def test_labels_are_read_in_the_encoding_of_the_zip():
    packed = zipped({"caf??/1.png": RED, "tea/1.png": GREEN}).replace(b"caf??", "café".encode())
    assert read(packed).replies == ["café", "tea"]
    # By itself, the first would pass for UTF-8.
    packed = zipped({"????/1.png": RED, "!!!!/1.png": GREEN})
    packed = packed.replace(b"????", "小猫".encode("gbk")).replace(b"!!!!", "小狗".encode("gbk"))
    assert "`encoding`" in question(packed)
    assert set(read(packed, encoding="gbk").replies) == {"小猫", "小狗"}


def test_images_are_not_silently_left_out():
    assert rows_of(with_files([{"prompt": "red.png", "completion": "red"}])) == [chat(shown(RED), assistant("red"))]
    assert "Each of 'mask', 'image'" in question(with_files([{"mask": "blue.jpg"} | asked(BASE64)]))
    assert "goes with an image" in question(zipped(FILES | {"images/red.txt": "Red.", "images/blue.txt": "Blue."}))
    titled = zipped(FILES | {"rows.csv": "# Exported today\n# By us\nfile,label\nred.png,red\nblue.jpg,blue\n"})
    assert "`skip_lines`" in question(titled)
    assert read(titled, skip_lines=2).replies == ["red", "blue"]
    forgotten = chat(user(f"<image>{ASK}"), assistant("red"))
    assert "has 0 images" in read(with_files([SAME_ROW["LLaMA-Factory"], forgotten])).only("error").message


def test_images_that_no_row_names_are_a_warning():
    result = read(with_files([{"question": ASK, "answer": "red"}]))
    assert "no row names: 'images/blue.jpg', 'images/red.png'" in result.only("warning").message


def test_parquet_gives_its_images_and_the_names_of_its_classes():
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["blue", "red"]}}
    cells = [RED, BLUE, b"\xfe\x00 not an image"]
    rows = pa.Table.from_pylist(
        [{"image": {"bytes": cell, "path": "1.png"}, "label": int(cell == RED)} for cell in cells]
    )
    result = read(parquet(rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})))
    assert result.rows == [chat(shown(RED), assistant("red")), chat(shown(BLUE), assistant("blue"))]
    assert (result.only("error").line, "is not a JPEG" in result.only("error").message) == (3, True)
    assert rows_of(parquet([asked(RED)])) == [ROW]


def test_the_sample_of_a_large_zip_previews_as_the_zip_does(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_SAMPLED_IMAGE_BYTES", 12 * 31_000)
    files = {f"{n % 2}/{n}.bmp": picture((n, 0, 0), (100, 100), "BMP") for n in range(60)}
    tables = {
        f"{name}.csv": table([asked(f"{n}.bmp") for n in order])
        for name, order in (("a", range(60)), ("b", range(59, 0, -1)))
    }
    for extra, options in ((tables, ReadOptions(files="b.csv")), ({}, ReadOptions())):
        (tmp_path / "zip").write_bytes(zipped(files | extra, method=0))
        write_sample(tmp_path / "zip", tmp_path / "sample", ReadOptions())
        whole, sampled = (preview(tmp_path / name, options) for name in ("zip", "sample"))
        assert (sampled.rows, sampled.thumbnails, len(whole.thumbnails)) == (whole.rows, whole.thumbnails, 5)
        assert read((tmp_path / "sample").read_bytes(), files=options.files).report.usable


def test_an_address_is_fetched_only_on_request_and_under_the_policy():
    seen = []

    def respond(method, path, headers, body):
        seen.append(path)
        if target := {"/moved": "/red", "/away": f"http://localhost:{port}/red", "/loop": "/loop"}.get(path):
            return 302, {"Location": target}, b""
        return 200 if path == "/red" else 404, {}, RED

    with serving(respond) as port:
        host = f"127.0.0.1:{port}"
        records = [asked(f"http://{host}/{path}") for path in ("moved", "moved", "away", "loop", "gone")]
        allowed = AddressPolicy(allowed=(host,))
        assert "`fetch_images`" in question(records[:1], policy=allowed)
        assert "private address" in question(records[:1], fetch_images=True, policy=AddressPolicy())
        assert seen == []
        result = read(records, fetch_images=True, policy=allowed)
    assert (result.rows, seen.count("/red")) == ([ROW, ROW], 1)
    for problem, fault in zip(result.at("error"), ["private address", "redirects", "404"], strict=True):
        assert fault in problem.message
