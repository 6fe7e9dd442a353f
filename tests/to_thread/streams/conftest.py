from .fixtures import no_worker_is_left, poll  # noqa: F401
