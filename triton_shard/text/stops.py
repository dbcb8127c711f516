"""The streaming stop handler."""

import re
from collections.abc import Iterable


class StopMatcher:
    """Cuts a stream of text before its first stop string, wherever the pieces happen to be divided.

    The first stop is the one that starts earliest. So with the stops `abcd` and `bc`, the text `abc` decides
    nothing yet: the next character settles whether `a` belongs to the result.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        if "" in self._stops:
            raise ValueError("a stop string cannot be empty")
        self._pattern = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")
        self._initials = {stop[0] for stop in self._stops}
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""
        self.stopped = False
        self.found = ""
        self.is_undecided = False  # It holds a stop, which an earlier one may yet overtake.

    def feed(self, piece: str, *, last: bool = False) -> str:
        """Return the text that is now safe to show. With `last`, nothing is held back."""
        if self.stopped:
            return ""
        text = self._held + piece
        undecided = len(text) if last else self._start_of_possible_stop(text)
        match = self._pattern.search(text)
        if match and match.start() <= undecided:
            self.stopped, self.found = True, match[0]
            return text[: match.start()]
        self.is_undecided = match is not None
        self._held = text[undecided:]
        return text[:undecided]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
