import hashlib

from tests.support.rest import chat_rows, jsonl


def test_parts_arrive_in_any_order_and_any_number_of_times(ada, settings):
    settings.PART_BYTES, content = 1000, jsonl(chat_rows())
    upload = ada.call("POST", "uploads", {"name": "rows.jsonl", "size": len(content)})
    path = f"uploads/{upload['id']}"
    assert "exactly 1000 bytes" in ada.refusal("PUT", f"{path}/parts/1", content[:999])["message"]
    assert "parts 1 to 3" in ada.refusal("PUT", f"{path}/parts/4", b"x")["message"]

    for number in (3, 1, 1, 2):
        ada.call("PUT", f"{path}/parts/{number}", content[(number - 1) * 1000 : number * 1000])
    first, again = (ada.call("POST", f"{path}/complete")["id"] for _ in range(2))

    assert first == again
    assert ada.read(first)["sha256"] == hashlib.sha256(content).hexdigest()


def test_a_file_past_the_limit_is_refused_before_a_byte_is_sent(ada):
    assert ada.refusal("POST", "uploads", {"name": "huge", "size": 2**34})["code"] == "too_large"


def test_an_upload_that_the_store_has_lost_says_to_start_again(ada, home):
    upload = ada.call("POST", "uploads", {"name": "a", "size": 3})["id"]
    next(home.rglob(".upload-*")).rmdir()

    assert ada.refusal("PUT", f"uploads/{upload}/parts/1", b"{}\n", 409)["code"] == "upload_gone"
