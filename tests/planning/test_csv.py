import csv

import pytest

from devmem.cli import main
from devmem.errors import InvalidArgument
from devmem.memory.planning import Buffer, Gap, read_csv, write_csv

CLEAN = "id,lower,upper,size\nentrée,0,3,1048576\nb,2,5,4096\n"
BUFFERS = [Buffer(0, 3, 1048576, name="entrée"), Buffer(2, 5, 4096, name="b")]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "in.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN + "Total,2,8,1052672\n",
        CLEAN + "Total,,,1052672\n",
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Buffers of one model,,,\n\n" + CLEAN.replace("\n", ",,\n,,,,,\n"),
        ' Size , "Buffer ID",START,upper,note\n1048576, entrée ,0,3,x\n"4096",b,2,5,\n',
        "buffer,begin,end,size\nentrée,0,2,1048576\nb,2,4,4096\n",
        'id,lower,upper,size\nentrée,0.0,3.00,"1,048,576"\nb,2,5,"4,096.00"\n',
        "id;lower;upper;size\nentrée;0,00;3;1.048.576\nb;2;5;4.096\n",
        "id;lower;upper;size\nentrée;0;3;1\u202f048\u202f576\nb;2;5;4,096E+03\n",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one(saved, content):
    assert read_csv(saved(content)) == BUFFERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected a header"),
        ("title\nid,lower,upper,bytes\n", "line 2: .* no column named size"),
        ("id,lower,upper,end,size\n", "line 1: two columns give upper"),
        ("id,lower,upper,size,aligment\n", "line 1: .*'alignment'"),
        (CLEAN + "\nc,1,2\n", "line 5: size is missing"),
        (CLEAN + "c,1,2,4,096\n", "line 4: it has 5 cells"),
        (CLEAN.replace("size", "size,,") + "c,1,2,4,096\n", "line 4: it has 5 cells"),
        (CLEAN + "c,1,2,4 KB\n", "line 4: size is '4 KB', which is not a whole number"),
        (CLEAN + "c,1,2.5,4\n", "line 4: upper is '2.5'"),
        (CLEAN + "c,1,2,1.05E+06\n", "line 4: .* rounded"),
        (CLEAN + "c,1,2,1.000\n", "line 4: .* decimals or a thousands separator"),
        (CLEAN + "c,3,2,4\n", r"line 4: upper \(2\) is less than lower \(3\)"),
        (CLEAN + "c,1,2," + "9" * 30, "line 4: size must fit"),
        (CLEAN + '"c,1,2,4\nd,1,2,4\n', "line 4: .* quotation mark"),
        ("lower,upper,size,gaps\n0,9,4,5-Mar\n", "line 2: the gap '5-Mar'"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81", "not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cause(saved, content, message):
    with pytest.raises(InvalidArgument, match=message):
        read_csv(saved(content))


def test_all_columns_are_read_and_written(saved, tmp_path):
    content = (
        "id,lower,upper,size,alignment,hint,gaps,offset\n"
        "a,0,10,8,4,-1,2-3 5-7@2:6,16\n"
        "b,-5,4,1,1,9,-4--2,\n"
    )
    buffers = [
        Buffer(0, 10, 8, 4, name="a", offset=16, gaps=[Gap(2, 3), Gap(5, 7, 2, 6)]),
        Buffer(-5, 4, 1, name="b", hint=9, gaps=[Gap(-4, -2)]),
    ]
    write_csv(tmp_path / "out.csv", buffers)

    assert read_csv(saved(content)) == buffers
    assert (tmp_path / "out.csv").read_text() == content


def test_a_buffer_may_be_called_total(saved):
    assert read_csv(saved(CLEAN + "total,0,1,4\n"))[-1] == Buffer(0, 1, 4, name="total")


def test_valid_utf8_is_never_taken_for_another_encoding(saved):
    content = "id,lower,upper,size,hint\nconv a,0,10,8192,\N{MINUS SIGN}1\n"
    assert read_csv(saved(content)) == [Buffer(0, 10, 8192, name="conv a")]


def test_an_end_column_makes_gaps_inclusive_too(saved):
    assert read_csv(saved("start,end,size,gaps\n0,9,4,2-3\n")) == [
        Buffer(0, 10, 4, gaps=[Gap(2, 4)])
    ]


def test_ids_stay_text_in_a_spreadsheet_and_come_back_unchanged(tmp_path):
    names = ["=1+1", "@sum", "'=a", "'plain", "-7", 'a,"b"', "two\nlines", "007", "张量"]
    path = tmp_path / "out.csv"
    write_csv(path, [Buffer(0, 1, 1, name=name) for name in names])

    with path.open(encoding="utf-8", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["'=1+1", "'@sum", "''=a", *names[3:]]
    assert [buffer.name for buffer in read_csv(path)] == names


def test_the_command_writes_a_solution_and_a_map(saved, tmp_path, capsys):
    output, page = tmp_path / "out.csv", tmp_path / "map.html"

    assert main(["plan", str(saved(CLEAN)), "-o", str(output), "--html", str(page)]) == 0

    assert output.read_text(encoding="utf-8") == (
        "id,lower,upper,size,offset\nentrée,0,3,1048576,0\nb,2,5,4096,1048576\n"
    )
    assert "in.csv" in page.read_text()
    assert "2 buffers in 1,052,672 bytes" in capsys.readouterr().out


def test_the_command_writes_nothing_if_the_buffers_cannot_fit(saved, tmp_path, capsys):
    output = tmp_path / "out.csv"

    assert main(["plan", str(saved(CLEAN)), "-o", str(output), "--capacity", "1048576"]) == 1

    assert "cannot fit in 1,048,576 bytes" in capsys.readouterr().err
    assert not output.exists()
