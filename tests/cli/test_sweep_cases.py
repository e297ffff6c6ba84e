"""The sweep's list of cases, as people save it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright._tools import text
from tilewright._tools.refusal import Refusal
from tilewright._tools.sweep import cases
from tilewright._tools.sweep.cases import Case, enumerate_cases, read_cases

HEADER = "batch_size,head_num,q_seqlen,kv_seqlen,head_dim,dtype"
CLEAN = f"{HEADER}\n2,24,4096,77,64,float16\n1,1,86400,86400,128,bfloat16\n"
SIZES_LAST = "dtype,batch_size,head_num,head_dim,q_seqlen,kv_seqlen"
CASES = [Case(2, 24, 4096, 77, 64, "torch.float16"), Case(1, 1, 86400, 86400, 128, "torch.bfloat16")]

SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "a title in another encoding": f"Résultats, 2 modèles\n\n{CLEAN}".encode("cp1252"),
    **{
        f"notes in {encoding}": f"{note}\n{CLEAN}".replace("dtype", "dtype,note")
        .replace("16\n", f"16,{note}\n")
        .encode(encoding)
        for encoding, note in {
            "gbk": "注意力用例",
            "shift_jis": "テストケース一覧表",
            "cp1251": "Тестовые случаи",
        }.items()
    },
    "no-break spaces from Windows": CLEAN.replace("4096", "4096\u00a0").encode("cp1252"),
    "full-width digits": CLEAN.replace("4096", "\uff14096"),
    "utf-32": CLEAN.encode("utf-32"),
    "a delimiter after each row": CLEAN.replace("16\n", "16,\n"),
    "notes under no heading": f"{SIZES_LAST},\nfp16,2,24,64,4096,77,7\nbf16,1,1,128,86400,86400,new",
    "a long run of carriage returns": CLEAN.replace("\n", "\r" * 100_000),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,0"),
    "old line ends": CLEAN.replace("\n", "\r").rstrip(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n \n"),
    "headers in words": CLEAN.replace(HEADER, HEADER.replace("_", " ").title()),
    "spaces": CLEAN.replace(",", " ,\u00a0 "),
    "decimals": CLEAN.replace("4096", "4096.0"),
    "thousands": CLEAN.replace("86400", '"86,400"'),
    "short types": CLEAN.replace("bfloat16", "bf16").replace("float16", "FP16"),
    "PyTorch's types": CLEAN.replace("bfloat16", "torch.BFloat16"),
    "two files joined": CLEAN.replace("float16\n", f"float16\n{HEADER}\n", 1),
    "other columns": (
        "dtype,index,HEAD_DIM,kv_seqlen,q_seqlen,head_num,batch_size,note\n"
        'float16,0,64,77,4096,24,2,"two,\nlines"\nbfloat16,1,128,86400,86400,1,1\n'
    ),
}


def read(folder, content):
    (path := folder / "cases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cases(path)[0]


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_cases(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == CASES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4096", "4.096"), "line 2, column q_seqlen: '4.096' is ambiguous"),
        (CLEAN.replace(",", ";").replace("4096", "4,096"), "line 2, column q_seqlen: '4,096' is ambiguous"),
        (CLEAN.replace("4096", "4,096"), "line 2, column 7: 'float16' lies beyond"),
        (f"{SIZES_LAST},,\nfp16,1,1,64,1,024,128,,", "line 2, column 5: '1,024' may be one number or two"),
        (f"{SIZES_LAST},\nfp16,1,1,64,86,400,128", "'86,400' may be one number or two"),
        (f"{SIZES_LAST},note\nfp16,1,1,64,128,86,400,new", "'new' lies beyond"),
        (f"{SIZES_LAST},note\nfp16,1,1,64,8,4,096", "'4,096' may be one number or two"),
        (CLEAN.replace("4096", "4万").encode("gbk"), "line 2, column q_seqlen: '4"),
        (CLEAN.encode().replace(b"4096", b"\xff096"), "096' is not a whole number"),
        (CLEAN + "," * 2_000_000, "line 4 is longer than the limit"),
        (CLEAN.replace("4096", "4096.5"), "'4096.5' is not a whole number"),
        (CLEAN.replace("86400", "8.64E+04"), "line 3, column q_seqlen: '8.64E+04' may have lost its last digits"),
        (CLEAN.replace(",77", ","), "line 2, column kv_seqlen: '' is empty"),
        (CLEAN.replace("24", "-24"), "column head_num: '-24' is not from 1 to 131,072"),
        (CLEAN.replace("128", "576"), "line 3, column head_dim: '576' is not from 1 to 512"),
        (CLEAN.replace("24", "9" * 5000), "is too long for a size"),
        (CLEAN.replace("24", "=2+2"), "'=2+2' is not a whole number"),
        (f"title\n\n{CLEAN}".replace("bfloat16", "fp32"), "line 5, column dtype: 'fp32' is neither"),
        (CLEAN.replace(",bfloat16", ""), "line 3, column dtype: '' is empty"),
        (CLEAN.replace("head_dim", "d"), "line 1: the header has no column head_dim"),
        (CLEAN.replace("dtype", "dtype,DType"), "more than one column dtype"),
        (f"1,1,8,8,64,bf16\n{CLEAN}", "line 1: '1,1,8,8,64,bf16' is a case, but stands above the header"),
        (CLEAN.replace("dtype", "dtype,note").replace(",float16", ',float16,"open'), "swallows other cases"),
        (CLEAN.partition("\n")[2], "no header"),
        ("", "no header"),
        (HEADER, "no case below the header"),
        (b"PK\x03\x04\x14\0\0\0\x08", "save it as CSV"),
        (bytes(range(256)), "not a text file"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_wrong_file_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(Refusal) as refusal:
        read(tmp_path, content)
    assert message in str(refusal.value) and len(str(refusal.value)) < 400


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "MAX_CASES", 1)
    with pytest.raises(Refusal, match="line 3: more than the limit of 1 cases"):
        read(tmp_path, CLEAN)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(Refusal, match="limit of 64 MiB"):
        read_cases(tmp_path / "huge.csv")


@settings(max_examples=200)
@given(st.integers(len(HEADER) + 1, len(CLEAN)), st.text(',;"\n\t .1e-=\u00a0é', min_size=1, max_size=4))
def test_a_stray_character_loses_no_case_in_silence(tmp_path_factory, place, stray):
    try:
        found = read(tmp_path_factory.getbasetemp(), CLEAN[:place] + stray + CLEAN[place:])
    except Refusal as refusal:
        assert "line " in str(refusal)
    else:
        assert len(found) == len(CASES)


def test_the_enumeration():
    whole = enumerate_cases(cases.ENUMERATION)
    assert len(whole) == 114_889 and whole[-1] == Case(1, 1, 118_888, 118_888, 128, "torch.bfloat16")
    assert [case.q_seqlen for case in enumerate_cases("10:30:10")] == [10, 20, 30]


@pytest.mark.parametrize("lengths", ["10", "0:5", "9:5", "1:5:0", "1:x", "1:2000000"])
def test_a_wrong_range_is_refused(lengths):
    with pytest.raises(Refusal, match=lengths):
        enumerate_cases(lengths)
