-- The ledger, format 1. Times are milliseconds since the Unix epoch.

-- A route with its model, as it stood when it was activated. Never changed.
CREATE TABLE generations (
    id       INTEGER PRIMARY KEY,
    route    TEXT NOT NULL,
    document BLOB NOT NULL
) STRICT;

CREATE TABLE jobs (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    inference_id TEXT NOT NULL UNIQUE,
    generation   INTEGER NOT NULL,
    state        TEXT NOT NULL DEFAULT 'READY',
    path         BLOB NOT NULL,               -- below the route's root
    stat         TEXT NOT NULL,
    source       BLOB NOT NULL,               -- JSON, as in the result
    admitted_ms  INTEGER NOT NULL,
    attempts     INTEGER NOT NULL DEFAULT 0,  -- those that have ended
    strikes      INTEGER NOT NULL DEFAULT 0,  -- cells that died while they owed this job
    token        INTEGER,                     -- of the dispatch whose reply counts
    due_ms       INTEGER,                     -- nothing happens to the job before this
    deadline_ms  INTEGER,
    error_code   TEXT,
    last_error   TEXT,
    result       INTEGER,                     -- the latest
    ending       TEXT,                        -- the state that the result leads to
    ended_ms     INTEGER,
    location     BLOB                         -- where completion moved the image
) STRICT;

CREATE INDEX jobs_in_line ON jobs (state, generation);
CREATE INDEX jobs_due ON jobs (due_ms) WHERE due_ms IS NOT NULL;
CREATE INDEX jobs_deadline ON jobs (deadline_ms) WHERE deadline_ms IS NOT NULL;
CREATE INDEX jobs_suspected ON jobs (strikes) WHERE strikes > 1 AND state = 'READY';

-- The life of a job. No other change of state can be committed.
CREATE TABLE edges (origin TEXT, target TEXT, PRIMARY KEY (origin, target)) STRICT, WITHOUT ROWID;

WITH life (origin, targets) AS (VALUES
    -- Claimed, or decided without a cell: by a deadline, a blocked model or its strikes.
    ('READY',             'INFERENCING RESULT_COMMITTED CLEANUP_PENDING'),
    -- Handed back, to be retried, or decided. With nothing to wait for, one order installs the
    -- evidence and completes the file, so the job goes straight to CLEANUP_PENDING.
    ('INFERENCING',       'READY RETRY_WAIT RESULT_COMMITTED CLEANUP_PENDING'),
    ('RETRY_WAIT',        'READY RESULT_COMMITTED CLEANUP_PENDING'),
    -- The evidence is installed before anything is published,
    ('RESULT_COMMITTED',  'PUBLISH_PENDING CLEANUP_PENDING CLEANUP_FAILED'),
    -- and the broker confirms before any file is moved.
    ('PUBLISH_PENDING',   'CLEANUP_PENDING PUBLISH_EXHAUSTED'),
    ('PUBLISH_EXHAUSTED', 'PUBLISH_PENDING'),
    ('CLEANUP_PENDING',   'CLEANUP_FAILED COMPLETED QUARANTINED INPUT_INVALID'),
    ('CLEANUP_PENDING',   'PROCESSING_EXHAUSTED BLOCKED_CONFIGURATION RETAINED_FAILED'),
    -- A repeated trigger's result is published again.
    ('CLEANUP_PENDING',   'RESULT_COMMITTED'),
    ('CLEANUP_FAILED',    'RESULT_COMMITTED CLEANUP_PENDING'),
    -- The same file arrives again and is completed again. Only a failure can be run again.
    ('COMPLETED',             'CLEANUP_PENDING'),
    ('QUARANTINED',           'CLEANUP_PENDING READY'),
    ('INPUT_INVALID',         'CLEANUP_PENDING READY'),
    ('PROCESSING_EXHAUSTED',  'CLEANUP_PENDING READY'),
    ('BLOCKED_CONFIGURATION', 'CLEANUP_PENDING READY'),
    ('RETAINED_FAILED',       'CLEANUP_PENDING READY')
)
INSERT INTO edges
SELECT origin, value FROM life, json_each('["' || replace(targets, ' ', '","') || '"]');

-- How many jobs are in each state, so that no pass and no report has to count them.
CREATE TABLE tallies (
    state      TEXT,
    generation INTEGER,
    jobs       INTEGER NOT NULL,
    PRIMARY KEY (state, generation)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER job_admitted AFTER INSERT ON jobs BEGIN
    INSERT INTO tallies VALUES (new.state, new.generation, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;

CREATE TRIGGER job_moved AFTER UPDATE OF state ON jobs BEGIN
    SELECT RAISE(ABORT, 'a job cannot take that edge')
    WHERE NOT EXISTS (SELECT 1 FROM edges WHERE origin = old.state AND target = new.state);
    UPDATE tallies SET jobs = jobs - 1 WHERE state = old.state AND generation = old.generation;
    INSERT INTO tallies VALUES (new.state, new.generation, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;

CREATE TRIGGER job_pruned AFTER DELETE ON jobs BEGIN
    UPDATE tallies SET jobs = jobs - 1 WHERE state = old.state AND generation = old.generation;
END;

-- What is in each route's root, and the job that last judged it.
CREATE TABLE files (
    route  TEXT,
    path   BLOB,
    stat   TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    marker TEXT,
    job    INTEGER NOT NULL,
    PRIMARY KEY (route, path)
) STRICT, WITHOUT ROWID;

-- Append-only. The id is the cursor of those who follow results.
CREATE TABLE results (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    job        INTEGER NOT NULL,
    succeeded  INTEGER CHECK (succeeded = 1),  -- null for a failure, of which a job may have many
    generation INTEGER NOT NULL,
    outcome    TEXT NOT NULL,
    capture_id TEXT,
    at_ms      INTEGER NOT NULL,
    UNIQUE (job, succeeded)
) STRICT;

CREATE INDEX results_by_capture ON results (capture_id) WHERE capture_id IS NOT NULL;

-- The exact bytes of each result's evidence, apart so that filters scan small rows.
CREATE TABLE evidence (
    result   INTEGER PRIMARY KEY,
    sha256   TEXT,  -- null if no sidecar is written
    document BLOB NOT NULL
) STRICT;

CREATE TABLE outbox (
    job       INTEGER PRIMARY KEY,
    attempts  INTEGER NOT NULL DEFAULT 0,
    queued_ms INTEGER NOT NULL DEFAULT 0,
    topic     TEXT NOT NULL,
    payload   BLOB NOT NULL
) STRICT;

-- What was published for a trigger, so that a repeat of it is answered with the same bytes.
CREATE TABLE answers (
    result  INTEGER PRIMARY KEY,
    topic   TEXT NOT NULL,
    payload BLOB NOT NULL
) STRICT;

-- Whatever befell a job off the usual path.
CREATE TABLE incidents (
    job   INTEGER NOT NULL,
    at_ms INTEGER NOT NULL,
    what  TEXT NOT NULL
) STRICT;

CREATE INDEX incidents_by_job ON incidents (job);

-- What else must outlive the scheduler: the active configuration, measurements, watermarks.
CREATE TABLE notes (key TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
