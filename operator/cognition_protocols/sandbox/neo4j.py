"""Neo4j Community, run from the official jars on Maven Central, and the Java that it needs.

An installed java and mvn are preferred, because they have the machine's trust store and mirrors.
"""

import hashlib
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Container, Sequence
from pathlib import Path

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.downloads import ensure_cached, run_downloader
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.settings import SandboxSettings

_JDK = "openjdk=21.0.10"
_MAVEN = "maven=3.9.16"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_POM = """\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>sandbox</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>
  </dependencies>
</project>
"""


def find_java_home(releases: Container[int]) -> Path:
    """Return the home of a Java whose major version is in ``releases``, which must include 21."""
    return _find_installed_java(releases) or conda_tools(_JDK).parent / "lib" / "jvm"


def _find_installed_java(releases: Container[int]) -> Path | None:
    home = os.environ.get("JAVA_HOME")
    for java in filter(None, (home and shutil.which(f"{home}/bin/java"), shutil.which("java"))):
        output = subprocess.run(
            [java, "-XshowSettings:properties", "-version"], capture_output=True, errors="replace"
        ).stderr
        properties = dict(
            re.findall(r"^ +java\.(home|specification\.version) = (.+)$", output, re.M)
        )
        release = properties.get("specification.version", "")
        if release.isdecimal() and int(release) in releases:
            return Path(properties["home"])
    return None


def fetch_maven_jars(group: str, artifact: str, version: str) -> Path:
    """Return a directory with the artifact's jar and the jars of its runtime dependencies."""

    def download_jars(directory: Path) -> None:
        pom = directory / "pom.xml"
        pom.write_text(_POM.format(group, artifact, version), encoding="utf-8")
        mvn = shutil.which("mvn") or conda_tools(_MAVEN, _JDK) / "mvn"
        options = ["--batch-mode", "--strict-checksums", "--update-snapshots"]
        # Makes Maven 3.9 fetch the hundreds of POMs in parallel. Earlier releases ignore it.
        options.append("-Daether.dependencyCollector.impl=bf")
        copy_arguments = [
            _COPY_JARS,
            "-DincludeScope=runtime",
            f"-DoutputDirectory={directory / 'lib'}",
        ]
        run_downloader(
            artifact,
            [mvn, *options, "--file", pom, *copy_arguments],
            directory,
            lambda log: f"{log.count('Downloaded from')} files",
            {"JAVA_HOME": str(find_java_home(range(17, 100)))},
        )

    return ensure_cached(artifact, [f"{group}:{artifact}:{version}"], download_jars) / "lib"


_JVM_FLAGS = (
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/java.io=ALL-UNNAMED",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "-Dfile.encoding=UTF-8",
    "-Djava.net.preferIPv4Stack=true",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-XX:+UseParallelGC",
)
_LIGHT_JVM_FLAGS = (
    "-XX:TieredStopAtLevel=1",
    # Maven has checked the jars' checksums.
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
)
# Planning a statement takes about a second on a cold JVM. By default, Neo4j plans it again when
# the statistics change, and for each order of magnitude of each list or string parameter.
_LIGHT_CONFIG = (
    "dbms.cypher.min_replan_interval=1d",
    "internal.cypher.use_parameter_size=false",
    "server.memory.query_cache.per_db_cache_num_entries=5000",
)
# Later releases broadcast their presence on the local network. Not all of them accept both keys.
_NO_FLEET = (
    "dbms.fleet_manager.enabled=false",
    "server.fleet_discovery.enabled=false",
    "server.config.strict_validation.enabled=false",
)
_HASH_ROUNDS = 1024


class Neo4j(Process):
    """A server with its data in ``directory``. ``config`` lines override defaults by key.

    ``light`` disables Java's optimizing compiler and query replanning. That saves CPU in a short
    run and is slower in a long one, so it suits tests and demos but not benchmarks.
    """

    @staticmethod
    def download() -> Path:
        return fetch_maven_jars("org.neo4j", "neo4j", SandboxSettings.load().sandbox_neo4j_version)

    def __init__(
        self,
        directory: Path,
        *,
        config: Sequence[str] = (),
        light: bool = False,
        password: str | None = None,
    ) -> None:
        settings = SandboxSettings.load()
        self.version = settings.sandbox_neo4j_version
        jars = self.download()
        is_version_5 = self.version.startswith("5.")
        java = find_java_home((17, 21) if is_version_5 else range(21, 100))
        entry_point = "CommunityEntryPoint" if is_version_5 else "Neo4jCommunity"
        self.directory = directory = directory.absolute()
        self.port = find_free_port()
        self.uri = f"bolt://{HOST}:{self.port}"
        self.auth = ("neo4j", password or secrets.token_hex(12))
        self.env = {"NEO4J_URI": self.uri, "NEO4J_AUTH": "/".join(self.auth)}
        config = [*_LIGHT_CONFIG, *config] if light else config
        self._write_config(config if is_version_5 else [*_NO_FLEET, *config])
        self._set_password()
        command: list[str | Path] = [
            java / "bin" / "java",
            *_JVM_FLAGS,
            *(_LIGHT_JVM_FLAGS if light else ()),
            f"-Xmx{settings.sandbox_neo4j_heap}",
            f"-Djava.io.tmpdir={directory}",
            f"--class-path={jars}/*",
            f"org.neo4j.server.{entry_point}",
            f"--home-dir={directory}",
            f"--config-dir={directory / 'conf'}",
            "--console-mode",
        ]
        super().__init__(
            "Neo4j", command, directory / "neo4j.log", is_ready=lambda: " Started." in self.log()
        )

    def _write_config(self, extra: Sequence[str]) -> None:
        lines = [
            "server.bolt.enabled=true",
            f"server.bolt.listen_address={HOST}:{self.port}",
            f"server.bolt.advertised_address={HOST}:{self.port}",
            "server.http.enabled=false",
            "server.memory.pagecache.size=512m",
            "dbms.security.auth_enabled=true",
            "dbms.usage_report.enabled=false",
            "db.tx_log.preallocate=false",
            "db.tx_log.rotation.retention_policy=keep_none",
            *extra,
        ]
        # Neo4j refuses a key that appears twice.
        by_key = {line.partition("=")[0].strip(): line for line in lines}
        path = self.directory / "conf" / "neo4j.conf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(by_key.values()) + "\n", encoding="utf-8")

    def _set_password(self) -> None:
        """Write the file of ``neo4j-admin dbms set-initial-password`` without starting a JVM."""
        user, password = self.auth
        salt = secrets.token_bytes(32)
        digest = salt + password.encode()
        for _ in range(_HASH_ROUNDS):
            digest = hashlib.sha256(digest).digest()
        path = self.directory / "data" / "dbms" / "auth.ini"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{user}:SHA-256,{digest.hex()},{salt.hex()},{_HASH_ROUNDS}:\n")
