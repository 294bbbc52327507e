"""Bytes become the text that was saved."""

import pytest

from .making import read

LEGACY = [
    ("Музей открыт каждый день, кроме вторника. Билеты продаются у главного входа.", "cp1251"),  # noqa: RUF001
    ("博物馆每天上午九点开门。门票在正门旁边的窗口出售。儿童可以免费参观。", "gbk"),
    ("博物館は毎朝九時に開きます。切符は正面の入口で買えます。", "shift_jis"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_as_people_save_it_reads_like_a_clean_one(encoding, newline):
    text = '\nCafé one, two, one, two.\n \n\nHe said "déjà vu".\n\n'
    assert read("a.txt", text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize(("text", "encoding"), LEGACY)
def test_a_legacy_encoding_is_detected_and_can_be_overruled(capsys, text, encoding):
    guessed, named = (read("a.txt", text.encode(encoding), each) for each in (None, "cp437"))
    assert guessed == text and "--encoding" in guessed.unread[0]
    assert named == text.encode(encoding).decode("cp437") and not named.unread
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "text", ["It\u2019s open.", "é", "20°C", "Log line.\n" * 40_000 + "£5", "a \x1b[31m b"], ids=len
)
def test_valid_utf8_is_never_misread(text):
    document = read("a.txt", text)
    assert document == text and not document.unread


@pytest.mark.parametrize("text", ["Zażółć gęślą jaźń. " * 50, "The café\u2019s open. It"], ids=len)
def test_a_stray_byte_is_named_and_garbles_nothing(text):
    with pytest.raises(ValueError, match="UTF-8 with a damaged byte in line 2"):
        read("a.txt", f"Title\n{text}".encode() + b"\x92s end")


@pytest.mark.parametrize(("text", "encoding"), [("We open at nine.", "utf-16-le"), ("九時に開きます。", "iso-2022-jp")])
def test_an_encoding_that_passes_for_utf8_must_be_named(text, encoding):
    with pytest.raises(ValueError, match="name its --encoding"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding) == text


def test_accents_after_much_ascii_are_found():
    text = "Log line.\n" * 40_000 + 'Café one, two. He said "déjà vu".'
    assert read("a.txt", text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("charset", "encoding", "text"),
    [
        ("iso-8859-2", "iso-8859-2", "Pociąg do Łodzi odjeżdża."),
        ("windows-1252", "cp1252", "20°C ± 2, 5 µm, ½ cup."),
        ("iso-8859-1", "cp1252", "“5 €”"),
        ("gb2312", "gbk", "钥匙在温室里。"),
        ("windows-1252", "utf-8", "Łódź"),
        ("windows-1252", "utf-16", "Łódź"),
        ("utf-8", "cp1252", "Café one, déjà vu."),
    ],
)
def test_a_page_is_read_by_its_charset_unless_its_bytes_rule_that_out(charset, encoding, text):
    assert read("a.html", f'<meta charset="{charset}"><p>{text}'.encode(encoding)) == text


def test_the_named_encoding_overrules_a_page_s_charset():
    assert read("a.html", "<meta charset=gbk>Łódź".encode("cp1250"), "cp1250") == "Łódź"
