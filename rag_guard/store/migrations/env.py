"""Run by Alembic, on the connection that `upgrade` passes."""

from alembic import context

from rag_guard.store.migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
