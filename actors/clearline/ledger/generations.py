"""Generations: a route and its model, frozen for the jobs that were admitted under them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import msgspec

from clearline.bundles.facts import ModelFacts
from clearline.ledger.database import Database, as_text
from clearline.records import from_json, to_json
from clearline.site.config import Route
from clearline.views import ModelName
from clearline.vision.rule_types import DecisionRules


@dataclass(frozen=True)
class Generation:
    id: int
    route: Route
    facts: ModelFacts

    @cached_property
    def model(self) -> ModelName:
        """Under the site's own name for it."""
        return ModelName(self.route.model.split("@")[0], self.facts.version, self.facts.digest)

    @cached_property
    def rules(self) -> DecisionRules | None:
        return self.route.decision_rules or self.facts.rules

    @cached_property
    def own_rules_digest(self) -> str | None:
        if not self.route.decision_rules:
            return None
        canonical = msgspec.json.encode(self.route.decision_rules, order="sorted")
        return f"sha256:{hashlib.sha256(canonical).hexdigest()}"

    @property
    def judge(self) -> tuple[str, str | None]:
        """What decides. Generations that agree on it give an image the same `inferenceId`."""
        return self.facts.digest, self.own_rules_digest


class Generations:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._read: dict[int, Generation] = {}

    def __getitem__(self, number: int) -> Generation:
        if number not in self._read:
            query = "SELECT document FROM generations WHERE id = ?"
            (document,) = self._db.execute(query, (number,)).fetchone()
            self._read[number] = Generation(number, *from_json(document, tuple[Route, ModelFacts]))
        return self._read[number]

    def add(self, route: Route, facts: ModelFacts) -> Generation:
        insert = "INSERT INTO generations (route, document) VALUES (?, ?) RETURNING id"
        (number,) = self._db.execute(insert, (route.id, to_json((route, facts)))).fetchone()
        self._read[number] = Generation(number, route, facts)
        return self._read[number]

    def numbers(self, route: str | None = None) -> list[int]:
        query = "SELECT id FROM generations WHERE ?1 IS NULL OR route = ?1"
        return [number for (number,) in self._db.execute(query, (route and as_text(route),))]
