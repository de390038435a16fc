"""Small durable values, by key."""

from typing import TypeVar

from clearline.ledger.database import Database
from clearline.records import from_json, to_json

T = TypeVar("T")


def read(db: Database, key: str, kind: type[T]) -> T | None:
    row = db.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
    return from_json(row[0], kind) if row else None


def write(db: Database, key: str, value: object) -> None:
    write_bytes(db, key, None if value is None else to_json(value))


def write_bytes(db: Database, key: str, value: bytes | None) -> None:
    if value is None:
        db.execute("DELETE FROM notes WHERE key = ?", (key,))
    else:
        db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (key, value))


def starting(db: Database, prefix: str) -> dict[str, bytes]:
    query = "SELECT key, value FROM notes WHERE key >= ?1 AND key < ?1 || char(1114111)"
    return dict(db.execute(query, (prefix,)))
