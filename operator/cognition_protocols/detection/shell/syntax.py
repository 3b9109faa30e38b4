"""Splits a command line into statements and words, as a POSIX shell would.

``shlex`` does not support here-documents or substitutions, and raises on a truncated line. This
parser accepts any text, in one pass.
"""

import re

from msgspec import Struct, field

MAX_DEPTH = 20

_BLANKS_AND_COMMENT = re.compile(r"(?:[ \t\r]|\\\r?\n)*+(?:#[^\n]*+)?")
# What precedes the next word. No group matches if a word follows the blanks.
_TOKEN = re.compile(
    _BLANKS_AND_COMMENT.pattern + r"(?:(?P<separator>&&|\|\||\|&?|[;\n]|&(?!>))"
    r"|(?P<redirect>(?:\d|&)?(?:<<<|<<-?|>[>|]|[<>]&?))|(?P<open>\()|(?P<close>\))|(?P<end>\Z))?"
)
# Unquoted text, and the character that makes the word continue, if any.
_WORD_PART = re.compile(r"""([^ \t\r\n'"`\\$;&|<>()]*+)(\$'|['"`\\$]|)""")
# An unquoted Windows path, whose backslashes are separators in PowerShell and cmd.
_WINDOWS_PATH = re.compile(
    r"""(?:(?:[A-Za-z]:|\.\.?|~|\$env:\w++)\\[\w.]|[^\s'"`;&|<>()]*?\\(?:SKILL\.md|scripts\\))"""
    r"""[^\s'"`;&|<>()]*+"""
)
_IN_QUOTES = re.compile(r'[^"\\$]++')
# By opening quote: the rest of the quoted text, and the closing quote unless it is truncated.
_QUOTED = {
    "'": re.compile(r"([^']*+)('?)"),
    "$'": re.compile(r"((?:[^'\\]|\\.)*+)('?)", re.DOTALL),
    "`": re.compile(r"([^`]*+)(`?)"),
}
_VARIABLE = re.compile(r"\$(?:(\w++)|\{(\w++)\})")
_ESCAPE = re.compile(r"""\\([ntr\\'"])""")
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r"}


class Variable(Struct):
    name: str
    source_text: str


#: Text, variables, and the statements of each ``$(...)``.
Word = list["str | Variable | list[Statement]"]


class Statement(Struct):
    words: list[Word] = field(default_factory=list)
    #: Operators with their targets. The target of a here-document is its body.
    redirects: list[tuple[str, Word]] = field(default_factory=list)
    #: The statements of a ``(...)``.
    group: list[Statement] = field(default_factory=list)
    #: The output is piped to the next statement.
    piped: bool = False
    #: The line ends inside a quote or here-document of this statement.
    is_truncated: bool = False
    #: The following operator: ``|``, ``&&``, ``||``, ``&``, or ``;`` for any other terminator.
    next_operator: str = ";"
    #: The statement starts with ``name()``.
    defines_function: bool = False


def parse_line(line: str) -> list[Statement]:
    return _Parser(line).statements(0)


def unescape(text: str) -> str:
    """Replace the backslash escapes in ``text``, as ``printf`` and ``$'...'`` do."""
    return _ESCAPE.sub(lambda match: _CONTROLS.get(match[1], match[1]), text)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._has_backslash = "\\" in text
        self._is_truncated = False

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _consume_literal(self, literal: str) -> bool:
        is_match = self._text.startswith(literal, self._position)
        if is_match:
            self._position += len(literal)
        return is_match

    def statements(self, depth: int) -> list[Statement]:
        """Read to the end of the text, or to the bracket that closes this level."""
        if depth > MAX_DEPTH:
            self._position, self._is_truncated = len(self._text), True
        statements = [Statement()]
        heredocs: list[tuple[Statement, str, Word]] = []
        while (token := self._consume_pattern(_TOKEN)) and (kind := token.lastgroup) != "end":
            current = statements[-1]
            if kind is None:
                current.words.append(self._parse_word(depth))
            elif kind == "separator":
                current.piped = token[kind] in ("|", "|&")
                current.next_operator = "|" if current.piped else token[kind].replace("\n", ";")
                statements.append(Statement())
                if token[kind] == "\n":
                    for heredoc in heredocs:
                        self._parse_heredoc(*heredoc, depth)
                    heredocs.clear()
            elif kind == "redirect":
                self._consume_pattern(_BLANKS_AND_COMMENT)
                target = self._parse_word(depth)
                current.redirects.append((token[kind], target))
                if token[kind] in ("<<", "<<-"):
                    heredocs.append((current, token[kind], target))
            elif kind == "open":
                group = self.statements(depth + 1)
                current.group += group
                # `name=()` is an empty array.
                is_name = len(current.words) == 1 and "=" not in str(current.words[0][:1])
                current.defines_function |= is_name and not group
            elif depth:
                break
            current.is_truncated |= self._is_truncated
        for heredoc in heredocs:
            self._parse_heredoc(*heredoc, depth)
        for statement in statements:
            is_empty = not (statement.words or statement.group)
            if is_empty and any(">" in operator for operator, _ in statement.redirects):
                # A redirect alone truncates its file, as it does after the null command.
                statement.words.append([":"])
        return [s for s in statements if s.words or s.group]

    def _parse_word(self, depth: int) -> Word:
        word: Word = []
        if self._has_backslash and (path := self._consume_pattern(_WINDOWS_PATH)):
            word.append(path[0].replace("\\", "/"))
        while part := self._consume_pattern(_WORD_PART):
            plain, special = part.groups()
            if plain:
                word.append(plain)
            if not special:
                break
            if special == '"':
                # The empty part marks the word as quoted.
                word += ["", *self._parse_expandable('"', depth)]
            elif special == "\\":
                word += ["", self._text[self._position : self._position + 1].strip("\n")]
                self._position += 1
            elif special == "$":
                self._position -= 1
                word += self._parse_expansion(depth)
            elif quoted := self._consume_pattern(_QUOTED[special]):
                if special == "`":
                    word.append(_Parser(quoted[1]).statements(depth + 1))
                else:
                    word += ["", quoted[1] if special == "'" else unescape(quoted[1])]
                self._is_truncated |= not quoted[2]
        return word

    def _parse_expandable(self, closing: str, depth: int) -> Word:
        """Parse double-quoted text, or the body of a here-document with an unquoted delimiter."""
        word: Word = []
        while self._position < len(self._text):
            if closing and self._consume_literal(closing):
                return word
            if plain := self._consume_pattern(_IN_QUOTES):
                word.append(plain[0])
            elif self._consume_literal("\\"):
                escaped = self._text[self._position : self._position + 1]
                word.append(
                    escaped.strip("\n") if escaped in f"$`\\\n{closing}" else f"\\{escaped}"
                )
                self._position += 1
            elif self._consume_literal('"'):
                word.append('"')
            else:
                word += self._parse_expansion(depth)
        self._is_truncated = True
        return word

    def _parse_expansion(self, depth: int) -> Word:
        if variable := self._consume_pattern(_VARIABLE):
            return [Variable(variable[1] or variable[2], variable[0])]
        if self._consume_literal("$("):
            return [self.statements(depth + 1)]
        self._position += 1
        return ["$"]

    def _parse_heredoc(self, statement: Statement, operator: str, target: Word, depth: int) -> None:
        """Replace the here-document's delimiter in ``target`` by its body."""
        delimiter = "".join(part for part in target if isinstance(part, str))
        lines = []
        while self._position < len(self._text):
            end = self._text.find("\n", self._position) + 1 or len(self._text)
            line, self._position = self._text[self._position : end], end
            line = line.lstrip("\t") if operator == "<<-" else line
            if line.rstrip("\r\n") == delimiter:
                break
            lines.append(line)
        else:
            statement.is_truncated = True
        body = "".join(lines)
        target[:] = [body] if "" in target else _Parser(body)._parse_expandable("", depth + 1)
