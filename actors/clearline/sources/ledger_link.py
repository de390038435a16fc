"""What a source may ask of the scheduler."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from clearline.messages import Admission, Known, Refusal


class LedgerLink(Protocol):
    """Each call blocks until the ledger has answered."""

    def admit(
        self,
        route: str,
        root: Path,
        admissions: Sequence[Admission],
        refusals: Sequence[Refusal] = (),
        vanished: Sequence[bytes] = (),
    ) -> list[str | None]:
        """The `inferenceId` of each admission, or None if it must be offered again shortly."""

    def known_files(self, route: str) -> dict[bytes, Known]: ...

    def knows_evidence(self, inference_id: str, sha256: str, written_at_ms: int) -> bool:
        """Whether it is on record, or older than anything that the ledger still keeps."""

    def shared_paths(self, route: str) -> set[bytes]:
        """The files that more than one unfinished job needs."""
