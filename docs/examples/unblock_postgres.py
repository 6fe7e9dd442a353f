"""PostgreSQL queries that stop on the server when their caller is cancelled."""

from trio_abandon import to_thread


async def query(pool, sql, params=None):
    """`pool` is a ``psycopg_pool.ConnectionPool``."""

    def work():
        with pool.connection() as conn:
            with to_thread.on_abandon(conn.cancel_safe, repeat_every=0.05):
                return conn.execute(sql, params).fetchall()

    return await to_thread.run_sync(work, interrupt_sockets=True)


async def query_sqlalchemy(engine, statement):
    """`engine` has a URL that starts with ``postgresql+psycopg://``."""

    def work():
        with engine.begin() as conn:
            cancel = conn.connection.driver_connection.cancel_safe
            with to_thread.on_abandon(cancel, repeat_every=0.05):
                return conn.execute(statement).all()

    return await to_thread.run_sync(work, interrupt_sockets=True)
