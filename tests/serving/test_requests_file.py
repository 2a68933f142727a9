"""The user's CSV file of requests."""

import pytest

from kerbitat.errors import InputError
from kerbitat.serving import requests_file

HEADER = "input_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", most=100):
        path = tmp_path / "requests.csv"
        path.write_bytes(text.encode(encoding))
        return requests_file.read_requests(path, most)

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}1024,256\n",
        "output_tokens,input_tokens\n256,1024",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,1024,256\n",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,GPT-4,1024,256,1280,API log\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1024,256\n",
        'prompt,response,prompt_tokens,completion_tokens\n"Say, ""hi""\nto me",hi,1024,256\n',
        "request,input,output\n7,1024,256\n",
        "usage.prompt_tokens,usage.completion_tokens\n1024,256\n",
        "ISL\tOSL\n1024.0\t256.00\n",
        "# input_len,output_len\n1.024000e+03,2.560000e+02\n",
        'Our requests\n\nInput (tokens),Output (tokens)\n"1,024",256\n# a comment\n,\n',
        "Input tokens;Output tokens\r\n1.024;256,0\r\n",
        "id,isl,osl\n1,1024,256\nid,isl,osl\nTotal,1024,256\n",
        f"{HEADER}0,0\n1024,256\n77,0\n",
    ],
)
def test_requests_are_read_as_people_and_traces_write_them(read, text):
    assert read(text) == ([1024], [256])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_are_read(read, encoding):
    assert read("isl,osl,user\r\n1,2,José\r\n3,4,Zoë\r\n", encoding) == ([1, 3], [2, 4])


@pytest.mark.parametrize("value", ["-5", "2.5", "1.000", "many", "nan", "#N/A", "1e99", "20000000", "²³x"])
def test_a_wrong_length_is_named_with_its_line(read, value):
    with pytest.raises(InputError) as error:
        read(f"{HEADER}1,2\n\n{value},2\n")
    assert f"line 4: 'input_tokens' is '{value}'" in str(error.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no columns for input and output"),
        ("1024,256\n", "it starts with '1024,256'"),
        (HEADER, "holds no request"),
        (f"{HEADER}1024\n", "line 2: 'output_tokens' is empty"),
        (f"{HEADER}1,024,256\n", "line 2: It has more cells"),
        (f"{HEADER}{'9' * 5000},1\n", "line 2: 'input_tokens' is '999"),
        ("isl,prompt_tokens,osl\n1,2,3\n", "'isl' and 'prompt_tokens' could both"),
        ('isl,osl,note\n1,2,a\n3,4,"open\n5,6,b\n', "not valid CSV after line 2"),
    ],
    ids=range(8),
)
def test_what_could_be_misread_is_an_error(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_its_rows_and_its_size_are_limited(read, monkeypatch):
    assert len(read(HEADER + "1,2\n" * 3, most=3)[0]) == 3
    with pytest.raises(InputError, match="more than 3 requests"):
        read(HEADER + "1,2\n" * 4, most=3)
    monkeypatch.setattr(requests_file, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="larger than 1 MiB"):
        read(HEADER + "1,2\n" * (1 << 18))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.csv"):
        requests_file.read_requests(tmp_path / "gone.csv", 1)
