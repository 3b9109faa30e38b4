# Any base with Python 3.15 or later and its venv module.
ARG BASE_IMAGE=python:3.15-slim-trixie

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all: \
    PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src

# Dependencies first, so that a change to the code reuses their layer.
COPY constraints.txt pyproject.toml ./
RUN python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && python3 -m venv /opt/venv \
    && chmod -R go-w /opt/venv \
    && /opt/venv/bin/pip install --requirement requirements.txt \
    && python3 -m venv /opt/build \
    && /opt/build/bin/pip install hatchling

COPY . .
# "providers" adds the judge's clients for Anthropic, Bedrock and Google.
ARG EXTRAS=
RUN /opt/build/bin/hatchling build --target wheel \
    && /opt/venv/bin/pip install "$(echo dist/*.whl)${EXTRAS:+[$EXTRAS]}"

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="cognition-protocols" \
      org.opencontainers.image.description="Finds out whether AI agents had a coordination protocol, used it, and what it cost."
# The official image has no bytecode, and a read-only container would compile it at every start.
RUN python3 -m compileall -q -f --invalidation-mode=unchecked-hash -x '/(test|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["cognition-protocols"]
CMD ["--help"]
