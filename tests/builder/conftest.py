from tests.support.fixtures import closed_world, daemon, small, tidy_images  # noqa: F401
