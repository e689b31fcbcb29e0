"""Takes secrets out of a command line, so that a record can be attached to a ticket."""

import re
from collections.abc import Mapping, Sequence

HIDDEN = "***"

_SHORTEST_KNOWN = 8  # a shorter value may be in any text by chance
_WORDS = "token|secret|passw(?:or)?d|passphrase|credentials?|auth|authorization|apikey|cookie|dsn"
# It ends in such a word: --hf-token is a secret, but --tokenizer and --max-tokens are not.
_NAME = rf"(?:{_WORDS}|(?<![a-z])(?:key|key[-_]id|pass|pwd?|pat|sig|signature)|(?-i:Key))"
_VALUE = r"""(?P<secret>\"(?:(?!\").)*\"|"[^"]*"|'[^']*'|[^\s"']+)"""
_IS_A_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# One whole argument, such as --password=two words.
_ASSIGNMENT = re.compile(rf"^[^\s=?/]*{_NAME}=(?P<secret>.+)$", re.IGNORECASE | re.DOTALL)
# These also find a secret inside an argument, as in `sh -c '...'`, JSON or a URL.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?:\bbearer|: *basic) +(?P<secret>[\w.~+/=-]{6,})",
        r"://(?P<secret>[^/\s]+)@",
        rf"""{_NAME}\\?["']?\s*(?:=|:(?!//))\s*{_VALUE}""",
        rf"(?<!\S)-[\w.-]*?{_NAME} +(?!--){_VALUE}",
        r"\blogin +(?:-\S+ +)*(?P<secret>\w[\w.-]{19,})",
        # The prefixes of Hugging Face, OpenAI, GitHub, GitLab, Slack, W&B, NVIDIA, AWS and Google.
        r"(?<![\w/-])(?P<secret>(?-i:hf_[A-Za-z0-9]{20,}|(?:sk-|gh[pousr]_|github_pat_|glpat-"
        r"|xox[abprs]-|wandb_v1_|nvapi-|AKIA|ASIA|AIza)[\w-]{16,}|eyJ[\w-]+\.[\w-]+\.[\w-]+))",
    )
]


class Secrets:
    """Finds secrets by their names and their forms, and by the environment's secret variables."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        named = (value for name, value in environ.items() if _IS_A_NAME.search(name))
        self._known = {value for value in named if len(value) >= _SHORTEST_KNOWN}
        self._known -= {environ.get("PWD"), environ.get("OLDPWD")}
        arguments = [
            self._argument(argument, previous)
            for argument, previous in zip(command, ["", *command], strict=False)
        ]
        self.command = [self.hide(argument) for argument in arguments]

    def _argument(self, argument: str, previous: str) -> str:
        is_a_flag = previous.startswith("-") and "=" not in previous and " " not in previous
        is_a_value = (is_a_flag and _IS_A_NAME.search(previous)) or (
            previous == "login" and len(argument) >= 20
        )
        if is_a_value and not argument.startswith("--"):
            return self._take(argument)
        for pattern in (_ASSIGNMENT, *_PATTERNS):
            argument = pattern.sub(self._replace, argument)
        return argument

    def _replace(self, match: re.Match[str]) -> str:
        start, end = (at - match.start() for at in match.span("secret"))
        return match[0][:start] + self._take(match["secret"]) + match[0][end:]

    def _take(self, secret: str) -> str:
        if len(secret := secret.strip("\\\"'")) >= _SHORTEST_KNOWN:
            self._known.add(secret)
        return HIDDEN

    def hide(self, text: str) -> str:
        """Hide the secrets that were found. An exception's message may repeat one."""
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text
