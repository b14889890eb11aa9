"""The part of a library's error that says what went wrong."""


def root_cause(error: BaseException) -> str:
    """Keras wraps a failure in a dump of the model's config, and requests in layers of retries. The first one tells."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error)[:500]
