"""The options that `score` and `report` share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import pydantic
from pydantic import BeforeValidator, Field

from algoray.runner.errors import UsageError, unknown


def listed(value: Any) -> Any:
    """Return the names in a text that parts them with commas.

    >>> listed("ogbg, wmt")
    ['ogbg', 'wmt']
    """
    if isinstance(value, str):
        return [name.strip().rstrip("/") for name in value.split(",") if name.strip()]
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]


class ScoreKeywords(TypedDict, total=False):
    """`ScoreOptions` as the keywords of a function, for editors and type checkers."""

    by: Literal["seconds", "steps", "examples"]
    against: Literal["leaderboard"]
    workloads: str | Sequence[str]
    submissions: str | Sequence[str]
    reference: str
    method: Literal["published", "rules"]
    benchmark: Literal["0.5", "0.6", "1.0"]
    ruleset: Literal["self", "external"]
    studies: int
    allow_mixed: bool


class ScoreOptions(pydantic.BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """What is scored, and how."""

    by: Literal["seconds", "steps", "examples"] | None = None
    """What a target costs; steps and examples need no hardware. Default: seconds."""
    against: Literal["leaderboard"] | None = None
    """Rank among the published version 1.0 results."""
    workloads: Names | None = None
    """Only these workloads, parted by commas."""
    submissions: Names | None = None
    """Only these submissions, parted by commas."""
    reference: str | None = None
    """A submission to give speedups against."""
    method: Literal["published", "rules"] = "published"
    """`published` reproduces the leaderboard; `rules` follows the written rules."""
    benchmark: Literal["0.5", "0.6", "1.0"] | None = None
    """The version whose workloads and budgets apply: 1.0, unless the logs are plainly of 0.5."""
    ruleset: Literal["self", "external"] | None = None
    """The tuning ruleset. Default: read from the results."""
    studies: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Studies expected of each workload, in place of the official count."""
    allow_mixed: bool = False
    """Rank results from unlike clocks or hardware together, with a warning."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ScoreOptions":
        """Return the options, or explain the first bad one; None means not given."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unknown("option", name, cls.model_fields) from None
            reason = problem["msg"].replace("Input should", "it must")
            raise UsageError(
                f"--{name.replace('_', '-')} cannot be {problem['input']!r}: {reason}."
            ) from None
