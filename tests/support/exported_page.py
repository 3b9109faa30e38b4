"""Reads an exported page, and compares it with the live one."""

import base64
import gzip
import json
import re

from cognition_protocols.report import assets

_TOTALS_SCRIPT = """
window.getTotals = async ([query, now]) => computeTotals(
  await source.rows(new URLSearchParams()), readEmbeddedJson("legend"),
  new URLSearchParams(query), now);
"""


def _round_numbers(document):
    def parse_number(text):
        return float(f"{float(text):.12g}")

    return json.loads(json.dumps(document), parse_float=parse_number, parse_int=parse_number)


def get_matching_totals(server, exported_page, queries):
    """Assert that `server` and the file compute the same totals, and return them by query."""
    # Load the page's functions without the router, which would initialize the page again.
    functions = assets.build_script(server.repository.catalog).rpartition("// The router")[0]
    exported_page.add_script_tag(content=functions + _TOTALS_SCRIPT)
    totals_by_query = {}
    for query in queries:
        from_server = totals_by_query[query] = server.json(f"/page/overview?{query}")
        assert (from_server.pop("reading"), from_server.pop("warnings")) == (None, [])
        del from_server["version"]
        from_file = exported_page.evaluate("getTotals", [query, from_server["now"]])
        for row in from_file["rows"]:
            del row["batch"], row["position"]
        assert _round_numbers(from_server) == _round_numbers(from_file), query
    return totals_by_query


def expand_exported_page(page):
    """Return the HTML `page` followed by its embedded data blocks, decompressed."""
    blocks = re.findall(r'<script type="application/gzip"[^>]*>([^<]*)<', page)
    assert blocks
    return page + "".join(gzip.decompress(base64.b64decode(block)).decode() for block in blocks)
