from tests.runtime.system.checks.support import environ  # noqa: F401
