from tests.runtime.checks.support import environ  # noqa: F401
