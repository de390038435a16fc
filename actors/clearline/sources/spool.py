"""A spool: the walk that is the authority on what work exists, and the look that proves a file."""

import os
import re
from collections.abc import Callable, Iterator

from wcmatch import glob

from clearline.errors import InvalidInput
from clearline.messages import Admission, Capture, Claim, Known, Refusal
from clearline.names import EVIDENCE_SUFFIX, shown
from clearline.site.config import SpoolSource
from clearline.sources import content, paths
from clearline.sources.evidence import Sidecars
from clearline.sources.readiness import Proof, prover_for

_GLOB_FLAGS = glob.GLOBSTAR | glob.IGNORECASE | glob.BRACE | glob.FORCEUNIX
_NEVER_INPUT = (paths.WORKING_PREFIX, paths.CAMERA_WORKING_PREFIX)
_NO_CAPTURE = Capture()


class Spool:
    """Gathers admissions, refusals and vanished files for its worker to report."""

    def __init__(
        self,
        source: SpoolSource,
        known: dict[bytes, Known],
        sidecars: Sidecars,
        clock: Callable[[], float],
    ) -> None:
        self.root = paths.as_root(source.root)
        self.known = known
        self.prover = prover_for(source.readiness, clock)
        self.admissions: dict[bytes, Admission] = {}
        self._refusals: list[Refusal] = []
        self._vanished: list[bytes] = []
        self._sidecars = sidecars
        self._included = _matcher(source.include, _GLOB_FLAGS)
        self._excluded = _matcher(source.exclude, _GLOB_FLAGS | glob.DOTGLOB)
        self._metadata = tuple(filter(None, [paths.CAMERA_SUFFIX, self.prover.suffix]))
        self._refused: dict[bytes, str] = {}
        self._unproven: dict[bytes, tuple[str, str]] = {}  # signature and digest, to hash once
        self._unlinked: set[bytes] = set()  # directories that were reached by no link just now

    def walk(self, enter: Callable[[bytes, int], None], start: bytes = b"") -> Iterator[None]:
        """Look at every file below `start`, in a fixed order, yielding after each."""
        unseen = set() if start else {*self.known, *self._refused, *self._unproven}
        pending = [start]
        while pending:
            directory = pending.pop()
            files, directories = self._list(directory, enter)
            pending += reversed(directories)
            unseen.discard(directory[:-1])
            for path in files:
                unseen.discard(path)
                if path not in self.admissions:
                    self.look(path)
                yield
        for path in unseen:
            self._forget(path)
            yield

    def look(self, path: bytes) -> None:
        known = self.known.get(path)
        if not known and not self._is_input(path):
            return
        try:
            status = os.lstat(self.root + path)
            if not known or known.stat != content.signature(status):
                paths.require_regular(status)
                self._examine(path, status, self._prove(path, status, known))
        except FileNotFoundError:
            pass
        except OSError as error:
            self._refuse(path, "UNREADABLE", str(error.strerror))
        except InvalidInput as error:
            if error.code != "CHANGED_DURING_READ":  # its writer's next event brings us back
                self._refuse(path, error.code, error.message)

    def accept(self, claim: Claim) -> None:
        """Admit a file on a camera's word. Raises `InvalidInput` unless the file bears it out."""
        path = self._below_root(paths.normalised(claim.relative_path))
        status = paths.contained_stat(self.root, path)
        if not self._is_input(path):
            raise InvalidInput("NOT_INCLUDED", "the route's globs leave it out")
        known = self.known.get(path)
        if known and known.stat == content.signature(status):
            Proof(claim).check(status.st_size, known.sha256)
        else:
            self._examine(path, status, Proof(claim))

    def look_at_due(self) -> Iterator[None]:
        for image in self.prover.due():
            self.look(image.removeprefix(self.root))
            yield

    def take_findings(self) -> tuple[list[Admission], list[Refusal], list[bytes]]:
        findings = list(self.admissions.values()), self._refusals, self._vanished
        self.admissions, self._refusals, self._vanished = {}, [], []
        self._unlinked.clear()
        return findings

    def _prove(self, path: bytes, status: os.stat_result, known: Known | None) -> Proof | None:
        try:
            return self.prover.prove(self.root + path, status, known)
        except InvalidInput as error:
            self._refuse(path, error.code, error.message)
            return None

    def _examine(self, path: bytes, status: os.stat_result, proof: Proof | None) -> None:
        known = self.known.get(path)
        if not proof and not known:
            return
        relative_path = self._vet(path)
        signature = content.signature(status)
        hashed_at, sha256 = self._unproven.get(path, ("", ""))
        if hashed_at != signature:
            sha256 = content.digest(self.root + path, status)
            self._unproven[path] = (signature, sha256)
        if known and known.sha256 == sha256:
            proof = proof or Proof(marker=known.marker)  # these bytes have been proved before
        else:
            self._sidecars.set_aside_unless_of(self.root + path, sha256)
        if not proof:
            return
        proof.check(status.st_size, sha256)
        del self._unproven[path]
        self._refused.pop(path, None)
        capture = proof.claim.capture if proof.claim else _NO_CAPTURE
        source = capture.source("spool", relative_path, status.st_size, sha256)
        self.admissions[path] = Admission(path, Known(signature, sha256, proof.marker), source)

    def _vet(self, path: bytes) -> str:
        """The path as results show it. A notification may come from behind a new link."""
        directory = paths.directory_of(path)
        if directory and directory not in self._unlinked:
            paths.require_no_links(self.root, directory)
            self._unlinked.add(directory)
        text = shown(path)
        if len(text) > paths.MAX_PATH_LENGTH:
            raise InvalidInput("PATH_TOO_LONG", f"it is over {paths.MAX_PATH_LENGTH} characters")
        return text

    def _list(
        self, directory: bytes, enter: Callable[[bytes, int], None]
    ) -> tuple[list[bytes], list[bytes]]:
        files: list[bytes] = []
        directories: list[bytes] = []
        try:
            # Watch first, so that a file is either listed or announced.
            enter(directory, os.lstat(self.root + directory).st_ino)
            with os.scandir(self.root + directory) as entries:
                for entry in entries:
                    path = directory + entry.name
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(path + b"/")
                    elif entry.is_symlink() and os.path.isdir(entry.path):
                        self._refuse(path, "SYMLINK", "a linked directory is not entered")
                    elif not path.endswith(self._metadata):
                        files.append(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._refuse(directory[:-1], "UNREADABLE", str(error.strerror))
        return sorted(files), sorted(directories)

    def _forget(self, path: bytes) -> None:
        image = self.root + path
        # A marker or sidecar left behind still speaks of the last version, so that stays known.
        traces = (b"", EVIDENCE_SUFFIX, self.prover.suffix or b"")
        if any(content.exists(image + suffix) for suffix in traces):
            return
        self._refused.pop(path, None)
        self._unproven.pop(path, None)
        if path in self.known:
            self._vanished.append(path)

    def _is_input(self, path: bytes) -> bool:
        if path.endswith(self._metadata) or path.rpartition(b"/")[2].startswith(_NEVER_INPUT):
            return False
        text = os.fsdecode(path)
        return self._included(text) and not self._excluded(text)

    def _below_root(self, path: bytes) -> bytes:
        """A camera's paths start at its output root, which may lie above ours."""
        if not content.exists(self.root + path):
            for slash in re.finditer(b"/", path):
                if self.root.endswith(b"/" + path[: slash.end()]):
                    return path[slash.end() :]
        return path

    def _refuse(self, path: bytes, reason: str, detail: str) -> None:
        if self._refused.get(path) != reason:
            self._refused[path] = reason
            self._refusals.append(Refusal(shown(path), reason, detail))


def _matcher(patterns: tuple[str, ...], flags: int) -> Callable[[str], bool]:
    expressions, _ = glob.translate(patterns, flags=flags)
    expression = re.compile("|".join(expressions) or "(?!)")
    return lambda path: expression.match(path) is not None
