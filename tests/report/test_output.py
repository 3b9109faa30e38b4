import io
from contextlib import redirect_stdout

import pytest

from cognition_protocols.base.errors import GraphUnavailable, InputError
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.output import Format, write_results
from cognition_protocols.session import Session


@pytest.mark.parametrize("output_format", Format)
def test_a_failure_leaves_no_partial_document_on_stdout(results, capsys, output_format):
    def iter_results_then_fail():
        yield results["no-protocol"]
        raise GraphUnavailable("gone")

    with pytest.raises(GraphUnavailable):
        write_results(iter_results_then_fail(), output_format, None, Catalog())
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("output_format", [Format.TABLE, Format.CSV])
def test_stdout_is_flushed_before_later_messages(output_format):
    pipe = io.BytesIO()
    with redirect_stdout(io.TextIOWrapper(pipe, encoding="utf-8")):
        write_results([], output_format, None, Catalog())
        assert pipe.getvalue().endswith(b"\n")


@pytest.mark.parametrize("name", [".", "absent/out.json", "file/out.json", "n" * 300])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        write_results([], None, tmp_path / name, Catalog())


def test_only_its_owner_can_read_a_page_with_conversations(tmp_path):
    path = tmp_path / "report.html"
    write_results([], None, path, Catalog(), load_session=Session)
    assert path.stat().st_mode & 0o777 == 0o600
