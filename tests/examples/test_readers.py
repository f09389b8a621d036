import gzip

import pytest

from examples.dlrm import criteo
from examples.movie_ratings import ratings

RATINGS = "7::0000012::9::300\n7::0000034::4::100\n8::0000056::7.5::200\n"
MOVIES = "0000012::Fantômas:: À bientôt (1913)::Crime|Drama\n0000034::Nothing (2000)::\n"
CELLS = [
    ["1", "5", "", "-1", *"1234567890", "68fd1e64", "", *"abcdefghijklmnopqrstuvwx"],
    ["0", *[""] * 39],
]
ROWS = [
    (1, [5, 0, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0], ["68fd1e64", "", *"abcdefghijklmnopqrstuvwx"]),
    (0, [0] * 13, [""] * 26),
]

AS_SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text[:-1].encode(),
    "latin-1": lambda text: text.encode("latin-1"),
}


def read_ratings(directory, ratings_text=RATINGS, movies_text=MOVIES, save=str.encode):
    (directory / "ratings.dat").write_bytes(save(ratings_text))
    (directory / "movies.dat").write_bytes(save(movies_text))
    return {name: column.tolist() for name, column in ratings.read(directory).items()}


def text_of(rows, separator="\t"):
    return "".join(separator.join(cells) + "\n" for cells in rows)


def read_clicks(directory, content):
    (directory / "day").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(criteo.read([directory / "day"]))


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("variant", AS_SAVED)
def test_ratings_read_the_same_however_they_were_saved(tmp_path, variant, has_header):
    texts = (
        "UserID::MovieID::Rating::Timestamp\n" * has_header + RATINGS,
        "movie_id::title::genres\n" * has_header + MOVIES,
    )
    assert read_ratings(tmp_path, *texts, AS_SAVED[variant]) == {
        "user": ["7", "8", "7"],
        "movie": ["0000034", "0000056", "0000012"],
        "genres": ["", "", "Crime|Drama"],
        "rating": [4, 7.5, 9],
        "time": [100, 200, 300],
    }


def test_a_movie_finds_its_genres_without_its_leading_zeros(tmp_path):
    assert read_ratings(tmp_path, "1::12::9::5\n")["genres"] == ["Crime|Drama"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"ratings_text": RATINGS + "\n1,2,3,4"},
            r"ratings.dat:5: expected user::movie::rating::time",
        ),
        ({"ratings_text": "1::tt12::9::5"}, r"ratings.dat:1: the movie must be .*'tt12'"),
        ({"ratings_text": f"{2**63}::1::9::5"}, r"ratings.dat:1: the user must be"),
        ({"ratings_text": "1::2::nan::5"}, r"ratings.dat:1: the rating must be a number"),
        ({"ratings_text": "1::2::9::1365029107000"}, r"ratings.dat:1: the time .* in seconds"),
        ({"ratings_text": "movie::user::rating::time\n" + RATINGS}, r"ratings.dat:1: the user"),
        ({"ratings_text": "\n"}, r"ratings.dat: there are no ratings"),
        ({"movies_text": ""}, r"movies.dat: there are no movies"),
        ({"movies_text": MOVIES + "12::Again::War"}, r"movies.dat:3: movie 12 is listed twice"),
        ({"save": lambda text: text.encode("utf-16")}, r"movies.dat:1: this is not UTF-8"),
    ],
)
def test_a_bad_rating_is_named_by_file_and_line(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_ratings(tmp_path, **changes)


@pytest.mark.parametrize("separator", ["\t", ",", ", ", ";"])
@pytest.mark.parametrize("header", [[], [criteo.COLUMNS], [[f"f{i}" for i in range(40)]]])
def test_clicks_read_the_same_however_they_were_saved(tmp_path, separator, header):
    for save in [*AS_SAVED.values(), lambda text: gzip.compress(text.encode())]:
        assert read_clicks(tmp_path, save(text_of(header + CELLS, separator))) == ROWS


def test_a_header_with_the_usual_names_places_the_columns(tmp_path):
    rows = [
        [extra, *reversed(cells)] for extra, cells in zip(["Id", *"12"], [criteo.COLUMNS, *CELLS])
    ]
    assert read_clicks(tmp_path, text_of(rows, ",") * 2) == ROWS * 2


def test_every_line_may_end_with_a_separator(tmp_path):
    assert read_clicks(tmp_path, text_of([[*cells, ""] for cells in CELLS])) == ROWS


def test_a_point_that_may_separate_thousands_is_warned_of_once(tmp_path):
    rows = [["1", number, *CELLS[0][2:]] for number in ("0.125", "2.5", "7.000", "8.000")]
    with pytest.warns(UserWarning, match=r"day:3: I1 is '7.000', and is read as 7\.") as warned:
        read = read_clicks(tmp_path, text_of(rows))
    assert [row.numbers[0] for row in read] == [0.125, 2.5, 7, 8] and len(warned) == 1


def test_quoted_cells_read_as_bare_ones(tmp_path):
    assert (
        read_clicks(tmp_path, text_of([[f'"{c}"' for c in cells] for cells in CELLS], ",")) == ROWS
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text_of([CELLS[0], CELLS[0][1:]]), r"day:2: expected 40 cells .* found 39"),
        (text_of([["yes", *CELLS[0][1:]]]), r"day:1: label must be a number .*'yes'"),
        (text_of([["2", *CELLS[0][1:]]]), r"day:1: the label must be 0 or 1"),
        (text_of([["1", "1e99", *CELLS[0][2:]]]), r"day:1: I1 must be a number that fits float32"),
        (text_of([[*CELLS[0][:-1], '"x'], CELLS[1]]), r"day:1: unexpected end of data"),
        (text_of([criteo.COLUMNS[1:], CELLS[0][1:]]), r"day:1: .* no label"),
        (text_of([criteo.COLUMNS]), r"day: there are no rows"),
        (text_of([[*CELLS[0], ""], [*CELLS[1], "x"]]), r"day:2: expected 40 cells .* found 41"),
        (text_of(CELLS, "|"), r"day:1: expected 40 cells"),
        (text_of([["1", "1,5", *CELLS[0][2:]]], ";"), r"day:1: I1 must be a number .*'1,5'"),
        (text_of([["Clicks", *[""] * 39], criteo.COLUMNS, *CELLS]), r"day:1: .*'Clicks'"),
        (text_of([[*[""] * 14, *CELLS[0][14:]], *CELLS]), r"day:1: label must be a number"),
        (text_of(CELLS).encode("utf-16"), r"day:1: this is not UTF-8"),
        (gzip.compress(text_of(CELLS).encode())[:-12], r"day: cannot be read"),
    ],
    ids=lambda value: "",
)
def test_a_bad_click_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_clicks(tmp_path, content)
