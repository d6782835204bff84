"""The SQL statements of the shared log."""

# A row's digest covers its write and all earlier ones, as in `ReplicaIdentity.advance_position`. The first
# row is not a write: it holds only the digest at which the log begins, or at which it was trimmed.
CREATE_TABLES = """
CREATE TABLE nodekin_log_head (
    id text NOT NULL, origin text NOT NULL, position bigint NOT NULL, digest bytea NOT NULL);
CREATE TABLE nodekin_log (
    position bigint PRIMARY KEY, digest bytea NOT NULL, action text NOT NULL, request bytea NOT NULL)
"""
# Any role that may write the log must be able to take a fencing token.
ADD_TOKEN_COLUMN = """
ALTER TABLE nodekin_log_head ADD COLUMN IF NOT EXISTS token bigserial;
GRANT USAGE ON SEQUENCE nodekin_log_head_token_seq TO PUBLIC
"""
INSERT_HEAD = """
WITH head AS (
    INSERT INTO nodekin_log_head SELECT id, %s, %s, sha256(convert_to(id, 'UTF8'))
    FROM CAST(gen_random_uuid() AS text) AS id RETURNING position, digest)
INSERT INTO nodekin_log SELECT position, digest, '', '' FROM head
"""
# Positions from a sequence would commit out of order, or never. The head row stays locked until the commit,
# so the next position is assigned only once this one can be read. The advisory lock, unlike the row lock,
# is granted in arrival order, so that waiting writes do not overtake one another.
APPEND_ENTRY = """
WITH head AS (
    UPDATE nodekin_log_head
    SET position = position + 1,
        digest = sha256(digest || sha256(%(payload)b) || convert_to(%(action)s, 'UTF8')),
        token = coalesce(%(token)s::bigint, nextval('nodekin_log_head_token_seq'))
    WHERE (SELECT pg_advisory_xact_lock(hashtext('nodekin_log'), 'nodekin_log'::regclass::int)) IS NOT NULL
        AND position = coalesce(%(only_after)s::bigint, position)
        AND (%(token)s::bigint IS NULL OR token < %(token)s)
        AND (%(replica_position)s::bigint IS NULL OR EXISTS (
            SELECT FROM nodekin_log WHERE position = %(replica_position)s AND digest = %(replica_digest)b))
    RETURNING position, digest),
entry AS (
    INSERT INTO nodekin_log SELECT position, digest, %(action)s, %(payload)b FROM head RETURNING position)
SELECT position, pg_notify('nodekin_log', position::text),
    set_config('idle_in_transaction_session_timeout', %(lock_timeout)s, true)
FROM entry
"""
# The first row is the entry at `after`. Its payload is NULL, as are the payloads beyond `max_bytes`.
SELECT_PAGE = """
SELECT position, digest, action, size,
    CASE WHEN position > %(after)s AND sum(size) OVER (ORDER BY position) <= %(max_bytes)s THEN request END
FROM (
    SELECT *, CASE WHEN position > %(after)s THEN octet_length(request) ELSE 0 END AS size FROM nodekin_log
    WHERE position >= %(after)s ORDER BY position LIMIT %(max_rows)s) AS page
ORDER BY position
"""
SELECT_HEAD = "SELECT id, origin, (SELECT min(position) FROM nodekin_log), position FROM nodekin_log_head"
SELECT_LOG_TABLE = "SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = 'nodekin_log'"
ENABLE_SYNCHRONOUS_COMMIT = """
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
