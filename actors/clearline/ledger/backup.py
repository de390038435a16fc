"""A copy of the ledger as of one moment, made while the site writes to it or while it is down."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from clearline.errors import ClearlineError, UsageError
from clearline.files import partial_beside, rename_no_replace, sync_directory
from clearline.ledger.database import read_ledger


def back_up(ledger: Path, target: Path) -> None:
    """The target appears whole or not at all, and never in place of another file."""
    taken = UsageError("OUTPUT_EXISTS", f"{target} exists; a backup never overwrites")
    if os.path.lexists(target):
        raise taken
    try:
        with partial_beside(target) as partial:
            with closing(read_ledger(ledger)) as db, partial.open("xb") as copy:
                db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(partial.absolute()),))
                os.fsync(copy)
            rename_no_replace(partial, target)
        sync_directory(target.parent)
    except FileExistsError:
        raise taken from None
    except (OSError, sqlite3.Error) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise ClearlineError("BACKUP_FAILED", f"cannot write {target}: {why}") from None
