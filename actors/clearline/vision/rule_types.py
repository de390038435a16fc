"""Decision rules as a bundle or a route writes them."""

from typing import Any, Literal

from msgspec import UNSET, field

from clearline.records import Document
from clearline.vision.outputs import Verdict

Operator = Literal[">=", ">", "<=", "<", "==", "!=", "count>=", "exists", "absent"]


class Condition(Document, frozen=True, omit_defaults=True):
    """A test (`path`, `op` and `value`), or a group of conditions (`all` or `any`)."""

    path: str | None = None
    op: Operator | None = None
    value: Any = UNSET
    all: tuple["Condition", ...] | None = None
    any: tuple["Condition", ...] | None = None

    @property
    def counts(self) -> bool:
        """Whether it asks how many matches there are, and not what they hold."""
        return self.op in ("exists", "absent", "count>=")


class DecisionRules(Document, frozen=True, omit_defaults=True):
    condition: Condition = field(name="pass")
    confidence: float | str | None = None  # a number or a path; reported, never compared
    threshold: float | str | None = None  # likewise
    outcome_on_pass: Verdict = "CLEAR"
    outcome_on_fail: Literal["HOLD", "FAIL"] = "HOLD"
    fail_on_empty: bool = False  # a path that matches nothing is false instead of unevaluable
