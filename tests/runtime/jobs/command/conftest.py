from tests.runtime.observe.test_webhook import hook  # noqa: F401
from tests.support.s3 import s3, s3_server  # noqa: F401
