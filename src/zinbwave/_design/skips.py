"""What a call could not test, and whether that stops the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._de.table import Question
from .._runtime.arguments import listing
from .._runtime.messages import warn
from .arguments import DesignArguments
from .factors import NotEstimableError

#: A level of `split_by` and one of `conserved_in`, or None for either.
type Part = tuple[str | None, str | None]


class Skips:
    """One of several parts is skipped, with a warning; if `lenient`, so is one comparison."""

    def __init__(self, arguments: DesignArguments, lenient: bool) -> None:
        self._arguments, self._lenient = arguments, lenient
        self._failures: list[tuple[Part, Question | None, NotEstimableError]] = []

    @contextmanager
    def skipping(self, part: Part, question: Question | None = None) -> Iterator[None]:
        try:
            yield
        except NotEstimableError as error:
            self.skip(part, question, error)

    def skip(self, part: Part, question: Question | None, error: NotEstimableError) -> None:
        if part == (None, None) and (question is None or not self._lenient):
            raise error
        self._failures.append((part, question, error))

    def check_any(self, any_left: bool) -> None:
        if not any_left:
            part, _, error = self._failures[0]
            if part == (None, None):
                raise error
            column = self._arguments.split_by or self._arguments.conserved_in
            raise ValueError(f"No level of {column!r} can be tested. In {_place(part, None)!r}: {error}")

    def warn(self) -> None:
        if self._failures:
            places = dict.fromkeys(_place(part, question) for part, question, _ in self._failures)
            cause = f"The cause in {next(iter(places))!r}: " * (len(places) > 1) + str(self._failures[0][2])
            column = self._arguments.split_by or self._arguments.conserved_in or self._arguments.groupby
            warn(f"Tests were skipped in {listing(places)} of {column!r}, and the others go on. {cause}")


def _place(part: Part, question: Question | None) -> str:
    return ", ".join(name for name in part if name is not None) or (question.group if question else "")
