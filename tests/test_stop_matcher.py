import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_shard.text.stops import StopMatcher

# A small alphabet makes overlaps common; the last two letters mean something in a regular expression.
texts = st.text("ab雨.\\", max_size=6)
stop_lists = st.lists(texts.filter(bool), max_size=4)


def cut_at_first_stop(text, stops):
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


@given(st.lists(texts, max_size=8), stop_lists)
def test_any_division_gives_the_text_cut_at_its_first_stop(pieces, stops):
    text, matcher = "".join(pieces), StopMatcher(stops)
    streamed = "".join(map(matcher.feed, pieces)) + matcher.feed("", last=True)
    assert streamed == cut_at_first_stop(text, stops) == StopMatcher(stops).feed(text, last=True)
    assert matcher.stopped == any(stop in text for stop in stops)


@given(st.lists(texts, max_size=8), stop_lists)
def test_only_what_could_still_become_a_stop_is_held_back(pieces, stops):
    matcher, fed, shown = StopMatcher(stops), "", ""
    for piece in pieces:
        fed, shown = fed + piece, shown + matcher.feed(piece)
        held = fed.removeprefix(shown)
        assert matcher.stopped or not held or any(stop.startswith(held) and stop != held for stop in stops)


def test_a_stop_inside_a_longer_one_waits_for_the_outcome():
    for ending, expected in (("d", "x"), ("!", "xa")):
        matcher = StopMatcher(["abcd", "bc"])
        assert matcher.feed("xabc") + matcher.feed(ending) == expected
        assert matcher.stopped


def test_an_empty_stop_is_refused():
    with pytest.raises(ValueError, match="empty"):
        StopMatcher([""])
