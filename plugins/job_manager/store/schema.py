"""The job manager's tables, and the views through which other modules read them."""

import sqlite3

from fluxlite.broker.schema import Schema

_FIRST = """
-- A job is its eventlog and its two documents. The columns from `userid` to `max_rss` are what the
-- eventlog folds to, written with it in the same statement, so that listing needs no fold.
-- What is not known yet is 0 or ''.
CREATE TABLE jobs (
    id           INTEGER PRIMARY KEY,
    jobspec      INTEGER NOT NULL,  -- jobspecs.id
    environment  INTEGER NOT NULL,  -- environments.id
    cc           TEXT NOT NULL,     -- FLUX_JOB_CC, for a copy
    userid       INTEGER NOT NULL,
    t_submit     REAL NOT NULL,
    name         TEXT NOT NULL,
    queue        TEXT NOT NULL,
    ntasks       INTEGER NOT NULL,
    duration     REAL NOT NULL,
    state        TEXT NOT NULL,     -- DEPEND, PRIORITY, SCHED, RUN, CLEANUP or INACTIVE
    urgency      INTEGER NOT NULL,
    priority     INTEGER NOT NULL,
    nnodes       INTEGER NOT NULL,  -- these three: as asked for, then as allocated
    ncores       INTEGER NOT NULL,
    ngpus        INTEGER NOT NULL,
    t_depend     REAL NOT NULL,
    details      TEXT NOT NULL,     -- '' or JSON of what few jobs have: see messages/jobs.py
    attempt      INTEGER NOT NULL DEFAULT 1,
    ranks        TEXT NOT NULL DEFAULT '',
    nodelist     TEXT NOT NULL DEFAULT '',
    t_run        REAL NOT NULL DEFAULT 0,
    expiration   REAL NOT NULL DEFAULT 0,
    t_cleanup    REAL NOT NULL DEFAULT 0,
    t_inactive   REAL NOT NULL DEFAULT 0,
    result       TEXT NOT NULL DEFAULT '',  -- COMPLETED, FAILED, CANCELED or TIMEOUT
    waitstatus   INTEGER NOT NULL DEFAULT -1,  -- of the `finish` entry
    cpu_time     REAL NOT NULL DEFAULT 0,
    max_rss      INTEGER NOT NULL DEFAULT 0,
    ended        INTEGER NOT NULL DEFAULT 0,  -- 1, 2, 3... in the order that jobs became inactive
    eventlog     TEXT NOT NULL      -- RFC 18. Entries are only ever appended.
);
-- SQLite uses a partial index only for a query that repeats its condition word for word.
-- For a list of three states it would build a temporary table at every write.
CREATE INDEX pending ON jobs (priority DESC) WHERE (state = 'SCHED' OR state IN ('DEPEND', 'PRIORITY'));
CREATE INDEX running ON jobs (t_run) WHERE state IN ('RUN', 'CLEANUP');
CREATE INDEX inactive ON jobs (ended) WHERE state = 'INACTIVE';

-- One request to submit. Its jobs have the ids `first` to `last`, and share documents, each of
-- which has the id of the first job that uses it. The token makes repeating the request harmless.
CREATE TABLE submissions (
    first   INTEGER PRIMARY KEY,
    last    INTEGER NOT NULL,
    userid  INTEGER NOT NULL,
    token   TEXT NOT NULL,
    refusal TEXT,                   -- why the job after `last` was not taken
    UNIQUE (userid, token)
);
-- As submitted, with the site's defaults. `jobspec-update` entries lie on top.
CREATE TABLE jobspecs (id INTEGER PRIMARY KEY, cwd TEXT NOT NULL, text BLOB NOT NULL);
CREATE TABLE environments (id INTEGER PRIMARY KEY, text BLOB NOT NULL);

-- Jobs submitted as waitable, until `fluxlite job wait` has reported them.
CREATE TABLE waitable (job INTEGER PRIMARY KEY);

-- What a node still has to run for a job that no longer waits for it: housekeeping, and the
-- epilogs that it missed while it was lost. See exec/node_cleanup.py.
CREATE TABLE chores (
    job     INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    rank    INTEGER NOT NULL,
    chore   BLOB NOT NULL,
    PRIMARY KEY (job, attempt, rank)
) WITHOUT ROWID;

-- What each user's jobs held, by the hour (seconds since the epoch / 3600). It outlasts a purge.
CREATE TABLE usage (
    hour         INTEGER NOT NULL,
    userid       INTEGER NOT NULL,
    jobs         INTEGER NOT NULL,  -- attempts that were freed in this hour
    core_seconds REAL NOT NULL,
    gpu_seconds  REAL NOT NULL,
    PRIMARY KEY (hour, userid)
) WITHOUT ROWID;
"""

_SWEEPS = """
ALTER TABLE jobs ADD COLUMN sweep INTEGER NOT NULL DEFAULT 0;     -- sweeps.id, or 0
ALTER TABLE jobs ADD COLUMN point INTEGER NOT NULL DEFAULT 0;     -- its index in the sweep
ALTER TABLE jobs ADD COLUMN replaced INTEGER NOT NULL DEFAULT 0;  -- 1 if its point has a later job
CREATE INDEX points ON jobs (sweep, point) WHERE sweep != 0;

CREATE TABLE sweeps (
    id     INTEGER PRIMARY KEY,  -- that of its first job
    ended  INTEGER NOT NULL,
    record BLOB NOT NULL         -- JSON: see model/sweep.py
);
CREATE INDEX active_sweeps ON sweeps (id) WHERE NOT ended;
"""

# See broker/damage.py. A job's covers its eventlog, and the columns that say what it runs.
_CHECKSUMS = """
ALTER TABLE jobs ADD COLUMN checksum INTEGER;
ALTER TABLE jobspecs ADD COLUMN checksum INTEGER;
ALTER TABLE environments ADD COLUMN checksum INTEGER;
"""

_TAILS = """
-- What follows the eventlog in a job's row, while it waits for very many others. See tails.py.
CREATE TABLE tails (
    job      INTEGER NOT NULL,
    place    INTEGER NOT NULL,
    entries  TEXT NOT NULL,
    checksum INTEGER NOT NULL,  -- as the job's would be with these
    PRIMARY KEY (job, place)
) WITHOUT ROWID;
"""

_BANKS = """
CREATE TABLE usage_without_banks AS SELECT * FROM usage;
DROP TABLE usage;
-- The key's columns come first, or some versions of SQLite take the table for damaged in a check.
CREATE TABLE usage (
    hour         INTEGER NOT NULL,
    userid       INTEGER NOT NULL,
    bank         TEXT NOT NULL,  -- '' for none
    jobs         INTEGER NOT NULL,
    core_seconds REAL NOT NULL,
    gpu_seconds  REAL NOT NULL,
    PRIMARY KEY (hour, userid, bank)
) WITHOUT ROWID;
INSERT INTO usage SELECT hour, userid, '', jobs, core_seconds, gpu_seconds FROM usage_without_banks;
DROP TABLE usage_without_banks;
"""

_HEADS = """
-- What comes before the eventlog in a job's row. It is empty unless the journal is damaged: see jobs.py.
CREATE TABLE heads (job INTEGER PRIMARY KEY, entries TEXT NOT NULL);
"""

WITH_HEAD = "coalesce((SELECT entries || eventlog FROM heads WHERE job = jobs.id), eventlog)"

DELETE_EMPTY_SWEEP = """DELETE FROM sweeps WHERE id = ?1 AND ended
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE sweep != 0 AND sweep = ?1)"""

# A row's details do not yet know of the dependencies that its tail says are met.
_DETAILS = """
    CASE WHEN state = 'DEPEND' AND EXISTS (SELECT 1 FROM tails WHERE job = jobs.id)
    THEN json_set(details, '$.dependencies', json((SELECT json_group_array(value) FROM (
        SELECT value FROM json_each(details, '$.dependencies')
        EXCEPT SELECT json_extract(value, '$.context.description')
        FROM tails, json_each('[' || replace(entries, char(10), ',') || 'null]') WHERE job = jobs.id
    )))) ELSE details END"""

# SQLite writes a simple view into the query that reads it, so the indexes above serve these too.
_VIEWS = {
    "job_records": f"""
        SELECT id, cc, userid, t_submit, name, queue, ntasks, duration, state, urgency, priority, nnodes,
            ncores, ngpus, t_depend, attempt, ranks, nodelist, t_run, expiration, t_cleanup,
            t_inactive, result, waitstatus, cpu_time, max_rss, ended, sweep, point, replaced,
            {_DETAILS} AS details,
            CASE state WHEN 'DEPEND' THEN {WITH_HEAD}
                || coalesce((SELECT group_concat(entries, '') FROM tails WHERE job = jobs.id), '')
                ELSE {WITH_HEAD} END AS eventlog,
            (SELECT cwd FROM jobspecs WHERE jobspecs.id = jobspec) AS cwd,
            (SELECT text FROM jobspecs WHERE jobspecs.id = jobspec) AS jobspec_text,
            (SELECT text FROM environments WHERE environments.id = environment) AS environment_text
        FROM jobs""",
    "sweep_ids": "SELECT id FROM sweeps",
    "hourly_usage": "SELECT hour, userid, jobs, core_seconds, gpu_seconds, bank FROM usage",
    "purged_count": "SELECT CAST(value AS INTEGER) AS count FROM state"
    " WHERE module = 'job-manager' AND key = 'purged'",
    # Whoever reports a job deletes it here in the same commit, even while no job manager is loaded.
    "waitable_jobs": """
        SELECT job FROM waitable;
        CREATE TRIGGER job_reported INSTEAD OF DELETE ON waitable_jobs BEGIN
            DELETE FROM waitable WHERE job = old.job;
        END""",
}

SCHEMA = Schema("job-manager", [_FIRST, _SWEEPS, _CHECKSUMS, _TAILS, _BANKS, _HEADS], _VIEWS)


def has_run(backup: sqlite3.Connection, id: int) -> bool:
    """For a restore, which reads a journal of any format before it is migrated."""
    sql = "SELECT 1 FROM jobs WHERE id = ? AND (t_run > 0 OR attempt > 1)"
    return backup.execute(sql, (id,)).fetchone() is not None
