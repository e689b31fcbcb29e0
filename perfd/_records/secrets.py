"""Takes secrets out of a command line, so that a record can be attached to a ticket.

It cannot recognise a secret without a telling name or form, as in `-p hunter2`.

An exception's message may repeat a secret. There, it hides the secrets of a known form, and the
values of 8 characters or more from the command or the environment. It does not go by names there,
because a message such as "missing key: lr" has no secret. A daemon knows no command.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "***"

_SHORTEST_KNOWN = 8  # a shorter value may be in any text by chance
_SHORTEST_PART = 12  # of a secret at the end of a message that was cut
_FREE_TEXTS = ("message", "exception", "title")  # these keys may repeat a part of the command
_NOT_A_TOKENIZERS = "".join(rf"(?<!{kind}[-_])" for kind in ("bos", "eos", "pad", "unk", "mask"))
_WORDS = "secret|passw(?:or)?d|passphrase|credentials?|auth|authorization|apikey|cookie|dsn"
_SHORT_WORDS = "key|key[-_]id|pass|pwd?|pat|sig|signature"
# It ends in such a word: --hf-token is a secret, but --tokenizer and --max-tokens are not.
_NAME = rf"(?:{_NOT_A_TOKENIZERS}token|{_WORDS}|(?<![a-z])(?:{_SHORT_WORDS})|(?-i:Key))"
_VALUE = r"""(?P<secret>\\"(?:(?!\\").)*\\"|"[^"]*"|'[^']*'|[^\s"';&|]+)"""
_SPACE = r"(?:\s|\\\n)+"  # a shell's line may go on after a backslash
_IS_A_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# Keys of Hugging Face, OpenAI, GitHub, GitLab, Slack, W&B, NVIDIA, AWS and Google, and JWTs.
_KNOWN_FORM = re.compile(
    r"(?<![\w/-])(?P<secret>hf_[A-Za-z0-9]{20,}|(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-"
    r"|wandb_v1_|nvapi-|AKIA|ASIA|AIza)[\w-]{16,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)
_BEARER = re.compile(r"(?:\bbearer|authorization: *\w+) +(?P<secret>[\w.~+/=-]{6,})", re.IGNORECASE)
_IN_A_URL = re.compile(r"://(?P<secret>[^/\s]+|[^/\s:]+:(?![0-9]+/)[^\s@]+)@")
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        # One whole argument, such as --password=two words.
        rf"^(?=-|\S+$)[^\s=?/]*{_NAME}=(?P<secret>.+)$",
        # The others also look inside an argument, as in `sh -c '...'`, JSON or a URL.
        _BEARER.pattern,
        _IN_A_URL.pattern,
        rf"""{_NAME}\\?["']?\s*(?:=|:(?!//))\s*{_VALUE}""",
        rf"(?<!\S)-[\w.-]*?{_NAME}{_SPACE}(?!--|\\\n){_VALUE}",
        rf"\blogin{_SPACE}(?:-\S+{_SPACE})*(?P<secret>\w[\w.-]{{19,}})",
    )
]


def _without_the_secret(match: re.Match[str]) -> str:
    start, end = (at - match.start() for at in match.span("secret"))
    return match[0][:start] + HIDDEN + match[0][end:]


class Secrets:
    """Finds secrets by their names and their forms, and by the environment's secret variables."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        named = (value for name, value in environ.items() if _IS_A_NAME.search(name))
        # Some such variables hold a path, as PWD and GOOGLE_APPLICATION_CREDENTIALS do.
        self._known = {
            value
            for value in named
            if len(value) >= _SHORTEST_KNOWN
            and not (os.path.isabs(value) and os.path.exists(value))
        }
        arguments = [
            self._argument(argument, previous)
            for argument, previous in zip(command, ["", *command], strict=False)
        ]
        self.command = [self._hidden(argument) for argument in arguments]

    def _argument(self, argument: str, previous: str) -> str:
        is_a_flag = previous.startswith("-") and "=" not in previous and " " not in previous
        is_a_value = (is_a_flag and _IS_A_NAME.search(previous)) or (
            previous == "login" and len(argument) >= 20
        )
        if is_a_value and not argument.startswith("--"):
            return self._take(argument)
        for pattern in (*_PATTERNS, _KNOWN_FORM):
            argument = pattern.sub(self._replace, argument)
        return argument

    def _replace(self, match: re.Match[str]) -> str:
        self._take(match["secret"])
        return _without_the_secret(match)

    def _take(self, secret: str) -> str:
        if len(secret := secret.strip("\\\"'")) >= _SHORTEST_KNOWN:
            self._known.add(secret)
        return HIDDEN

    def _hidden(self, text: str) -> str:
        for secret in sorted(self._known, key=len, reverse=True):
            for length in range(len(secret), min(len(secret), _SHORTEST_PART) - 1, -1):
                if secret[:_SHORTEST_PART] not in text:
                    break
                text = text.replace(secret[:length], HIDDEN)
        for pattern in (_BEARER, _IN_A_URL, _KNOWN_FORM):
            text = pattern.sub(_without_the_secret, text)
        return text

    def hide(self, value: Any, key: str = "") -> Any:
        """Copy a record, a summary or a log's lines, without the secrets in their messages."""
        if isinstance(value, dict):
            return {name: self.hide(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        return self._hidden(value) if key in _FREE_TEXTS and isinstance(value, str) else value
