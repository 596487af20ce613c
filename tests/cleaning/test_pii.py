import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray.cleaning import pii

PERSONAL = {
    "[EMAIL]": [
        *("taro@example.jp", "first.last+tag@mail.example.co.uk", "o'neil@example.photography"),
        *("A_1@Example.COM", "jo@example.email", "ｔａｒｏ＠ｅｘａｍｐｌｅ．ｊｐ"),
        *("josé.núñez@example.org", "jose\u0301@exämple.de", "иван@пример.рф", "राम@उदाहरण.भारत"),
        *(
            "山田@example.jp",
            "taro@例え.jp",
            "jo@xn--r8jz45g.xn--p1ai",
            "li@163.com",
            "jo@corp.local",
        ),
    ],
    "[PHONE]": [
        *("٠٩٠-١٢٣٤-٥٦٧٨", "+33\u202f6\u202f12\u202f34\u202f56\u202f78"),
        *("03-1234-5678", "090-1234-5678", "0120-123-456", "09012345678", "03(1234)5678"),
        "090.1234.5678",
        *(
            "(045) 123-4567",
            "０３－１２３４－５６７８",
            "０９０ー１２３４ー５６７８",
            "020 7946 0958",
        ),
        *("+81 90 1234 5678", "+81-3-1234-5678", "+819012345678", "+44 (0)20 7946 0958"),
        *("(415) 555-0132", "415-555-0132", "1-800-555-0199", "415.555.0132", "+1 (415) 555-0132"),
    ],
    "[IP]": ["8.8.8.8", "93.184.216.34", "2606:4700:4700::1111", "2a00:1450:4001:81b:0:0:0:200e"],
}
HARMLESS = [
    *("@app.route('/')", "+@pytest.mark.slow", "x = a@b", "q@k.transpose(1, 2)", "x@self.weight"),
    *("X@np.linalg.inv(A)", "A@torch.eye(3)", "W@x.mT", r'\n@app.get("/x")', "x = 1 +2147483647"),
    *(
        "x@w.to(device)",
        "hidden@weights.to('cpu')",
        "x@w.data",
        "y = hidden@weights.data",
        "x@w.at[0]",
    ),
    *(
        "icon@2x.avif",
        "icon@3x.ai",
        "logo@1.5x.heic",
        "pkg@1.2.3.zip",
        "x@w.float()",
        "x@layer.bias",
    ),
    r'\n@app.post("/x")',
    *("Java 1.8.0.202", 'AssemblyVersion("41.0.45.3")', "OID 2.5.4.41", "128.256.1024"),
    *("logo@2x.png", "react@18.2.0", "git@github.com:me/repo", "@taro"),
    *("2024-01-31", "01-02-2024", "2024.01.31", "2024-01-31 12:34:56", "2024-01-31T09:00:00+09:00"),
    *("〒060-0001", "ISBN 978-4-06-293842-6", "0-306-40615-2", "1234567890", "0000012345"),
    *("3.14159265358979", "x+1234567890", "+1000000000", "+12345678.901", "1,234,567,890"),
    *("0x0312345678", "550e8400-0312-3456-7890-446655440000", "100 200 3000", "a[2000::2]"),
    *("1.2.3", "v93.184.216.34", "version 10.50.1.4", "バージョン120.0.64.5", "2.6.32.5"),
    *("Chrome/120.0.99.109", "pkg==4.8.0.76", "1.3.6.1.4.1", "999.1.1.1", "255.255.255.0"),
    *("127.0.0.1", "192.168.1.10", "10.0.0.1", "172.16.5.4", "192.0.2.1", "2001:db8::8:1", "::1"),
]
FRAMES = ["{}", "連絡は{}まで。", "Write to {}.", "<{}>\n", '"{}", or', "（{}）", "\ud800 {}, b"]


@pytest.mark.parametrize(("mark", "item"), [(m, i) for m, items in PERSONAL.items() for i in items])
def test_it_is_masked_in_any_text(mark, item):
    assert pii.masked([f.format(item) for f in FRAMES]) == [f.format(mark) for f in FRAMES]


@pytest.mark.parametrize("item", HARMLESS)
def test_what_only_looks_like_it_stays(item):
    texts = [frame.format(item) for frame in FRAMES if "@" not in item or "<" not in frame]
    assert pii.masked(texts) == texts


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("TEL03-1234-5678 FAX:0312345679", "TEL[PHONE] FAX:[PHONE]"),
        ("ping 9.9.9.10, http://93.184.216.34:80/", "ping [IP], http://[IP]:80/"),
        ("digits = '0123456789', 連絡先 0312345678", "digits = '0123456789', 連絡先 [PHONE]"),
        ("03-1234-5678/03-1234-5679,03-1234-5670FAX", "[PHONE]/[PHONE],[PHONE]FAX"),
        ("+1 415 555 0132 24 hours, call 415 555 0133", "[PHONE] 24 hours, call [PHONE]"),
        ("tcp/93.184.216.34 ip==93.184.216.34", "tcp/[IP] ip==[IP]"),
        ("from 23.20.11.5 port 22, so...jo@example.com", "from [IP] port 22, so...[EMAIL]"),
        ("jo@example.jp(office), hans@firma.at(Büro)", "[EMAIL](office), [EMAIL](Büro)"),
        ("Jo <jo@gmail.con> E<lt>jo@iki.fiE<gt>", "Jo <[EMAIL]> E<lt>[EMAIL]E<gt>"),
        ("jo@gmail.com.Please, jo@mail.ru.Спасибо", "[EMAIL].Please, [EMAIL].Спасибо"),
        ("jo@gmail.comPhone: E<lt>jo@a.COME<gt>", "[EMAIL]Phone: E<lt>[EMAIL]E<gt>"),
        ("mail = hans@firma.at, anna@firma.info[1]", "mail = [EMAIL], [EMAIL][1]"),
        ("john@2x.com, jo@acme.corp, 使用@app.post装饰器", "[EMAIL], [EMAIL], 使用@app.post装饰器"),
        ("a@b.jpかhana.ko@example.com", "[EMAIL]か[EMAIL]"),
        ("a@b.jp(担当)、c@d.jp", "[EMAIL](担当)、[EMAIL]"),
    ],
)
def test_the_words_around_it_count(text, result):
    assert pii.masked([text]) == [result]


ITEMS = [*(item for items in PERSONAL.values() for item in items), *HARMLESS, *"  \n\n、a1.-@(+"]


@given(st.lists(st.sampled_from(ITEMS), max_size=8).map("".join))
def test_the_quick_search_for_likely_lines_misses_nothing(text):
    lines = text.split("\n")
    for kind in pii._KINDS.values():
        lines = [pii._mask_line(line, kind) for line in lines]
    assert pii.masked([text]) == ["\n".join(lines)]
