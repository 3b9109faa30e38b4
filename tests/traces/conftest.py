import json
from dataclasses import dataclass
from functools import cache

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.traces import read_sessions

get_limits = cache(Limits)


@dataclass
class ReadResult:
    sessions: list
    errors: list

    @property
    def only_session(self):
        assert self.errors == []
        (session,) = self.sessions
        return session

    @property
    def ids(self):
        return [session.id for session in self.sessions]


@pytest.fixture
def read_files(tmp_path, monkeypatch):
    """A function that writes and reads files 0, 1, ... from bytes, text or JSONL records."""
    monkeypatch.chdir(tmp_path)

    def read_files(*contents, paths=None, **limits):
        for number, content in enumerate(contents):
            if isinstance(content, list):
                content = "".join(json.dumps(record) + "\n" for record in content)
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / str(number)).write_bytes(data)
        errors = []
        names = paths or [str(number) for number in range(len(contents))]
        sessions = list(read_sessions(names, get_limits(**limits), errors.append))
        return ReadResult(sessions, [str(error) for error in errors])

    return read_files
