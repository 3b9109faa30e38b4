"""A cluster whose CA certificate lacks the extensions that Python requires."""

import json
import ssl

import pytest
from aiohttp import web

from cognition_protocols.kube.client import ApiError, connect
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from tests.support.certificates import write_legacy_cluster_certificates


@pytest.fixture
async def send_request(tmp_path, monkeypatch):
    """A function that sends a request to the cluster, trusting the given CA file."""

    async def handle_request(request):
        return web.json_response({"reached": True})

    async def request(authority):
        cluster = {"server": f"https://{HOST}:{port}", "certificate-authority": str(authority)}
        config = {
            "clusters": [{"name": "old", "cluster": cluster}],
            "users": [{"name": "old", "user": {"token": "made-up"}}],
            "contexts": [{"name": "old", "context": {"cluster": "old", "user": "old"}}],
            "current-context": "old",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        async with connect() as client:
            return await client.get(ANALYSES, "default", "any")

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("no_proxy", HOST)
    write_legacy_cluster_certificates(tmp_path)
    tls, port = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), find_free_port()
    tls.load_cert_chain(tmp_path / "apiserver.crt", tmp_path / "apiserver.key")
    runner = web.ServerRunner(web.Server(handle_request))
    await runner.setup()
    await web.TCPSite(runner, HOST, port, ssl_context=tls).start()
    yield request
    await runner.cleanup()


async def test_the_error_names_the_setting_and_non_strict_mode_still_verifies(
    send_request, tmp_path, monkeypatch
):
    setting = "COGNITION_PROTOCOLS_KUBE_STRICT_CERTIFICATES"
    with pytest.raises(ApiError, match=f"not trusted .* set {setting}=false"):
        await send_request(tmp_path / "ca.crt")

    monkeypatch.setenv(setting, "false")
    assert await send_request(tmp_path / "ca.crt") == {"reached": True}
    write_legacy_cluster_certificates(tmp_path / "other")
    with pytest.raises(ApiError, match=r"not trusted .* certificate authority in the kubeconfig"):
        await send_request(tmp_path / "other" / "ca.crt")
