"""How the step declines an optimizer or a hyperparameter."""

import traceback


class RefusalError(ValueError):
    """The message names the cause and the way out."""

    # By this mark a runner knows it, also in a copy of this file.
    is_refusal = True


def failure_text(error: BaseException) -> str:
    """Return an error with the line at which it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    message = str(error).strip().partition("\n")[0]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message}{place}"
