"""The errors that users are expected to meet. Each message is one line that names the cause."""


class SpuriousError(Exception):
    """A failure that needs no traceback."""

    exit_code = 1


class InputError(SpuriousError):
    """A file, flag or model name cannot be used."""

    exit_code = 2


class Stopped(SpuriousError):
    """The run ended early with its work saved. The same call resumes it."""

    exit_code = 3


def build_missing_extra_error(feature: str, extra: str) -> InputError:
    return InputError(f"{feature} needs the {extra} extra. In the project's directory, run: pip install '.[{extra}]'")
